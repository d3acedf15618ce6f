"""From an exported program to a Lowered: the network, its signature and its report."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from trtquant import ops
from trtquant.backend import boundary, builder, definition, overheads, ranges
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.export import Call
from trtquant.compiler.self_check import Subject
from trtquant.converters.passes import carried_boundary
from trtquant.converters.rewrite import NARROWS_DOUBLES, Record, packed_layers
from trtquant.errors import InputError
from trtquant.families.calls import Inferred
from trtquant.logs import progress
from trtquant.lora.attaching import Attached
from trtquant.lowered import Lowered
from trtquant.options import Prefer
from trtquant.provenance import Origin
from trtquant.report import TRAFFIC, LayerReport, Report
from trtquant.signature import Signature, flatten_arguments
from trtquant.target import Target

_FOLDED = "Its input is a constant, so the engine holds its result and not its weight."
_UNUSED = "The model did not call this layer, so it is not in the engine."


@dataclass(frozen=True)
class Extras:
    """What an engine has beyond its graph."""

    inferred: Inferred | None = None
    adapters: Attached | None = None
    origin: Origin | None = None
    tokenizer: bytes | None = None


def lower_program(
    program: ExportedProgram,
    call: Call,
    target: Target,
    prefer: Prefer,
    expected: Sequence[LayerReport],
    notes: Sequence[str],
    extras: Extras,
) -> Lowered:
    """``expected`` is what ``prepare`` found, which the graph may not all reach."""
    record, leaves = Record(target, prefer), call.leaves
    # Torch-TensorRT draws random example tensors, which must not move the caller's generator.
    with answering_device_queries(target), torch.random.fork_rng(devices=[]), overheads.trimmed():
        progress.info("Lowering the graph")
        settings = definition.default_settings()
        module = definition.decompose(program, settings)
        if extras.adapters is not None:
            leaves |= boundary.lift_buffers(module, extras.adapters.buffers())
        boundary.check_boundary(module)
        builder.check_types(module, target)
        types = carried_boundary.rewrite(module)
        record.pack(module, settings)
        module = definition.run_passes(module, settings)
        if not record.layers:
            raise InputError(
                "nothing quantized takes part in this call, so the engine would be an ordinary dense one. "
                "Quantize the model first, or use torch_tensorrt.compile."
            )
        signature = boundary.flatten_boundary(
            module, program.call_spec.out_spec, call.parameters, leaves, types
        )
        inputs = signature.paths
        signature = _completed(_with_caches(signature, module), extras)
        progress.info("Defining the network")
        names = [binding.name for binding in signature.outputs]
        network = definition.define(module, ranges.inputs_for(signature), settings, names)
    signature = dataclasses.replace(signature, data_dependent=network.is_data_dependent)
    notes = [*notes, *_remarks(signature, boundary.unbounded_inputs(module))]
    notes += [NARROWS_DOUBLES] if record.narrows_doubles else []
    report = Report(str(target), _rows(module, record, expected), notes=tuple(notes))
    assert record.reference is not None
    given = flatten_arguments(call.parameters, *program.example_inputs) if program.example_inputs else {}
    examples = [_indices(given.get(path)) for path in leaves]
    subject = Subject(record.reference, examples, list(map(inputs.get, leaves)))
    return Lowered(network, signature, report, extras.tokenizer, subject)


def _indices(example: object) -> Tensor | None:
    """The self-check makes up floats, and so need not keep them."""
    is_real = type(example) is Tensor and example.numel() and not example.is_meta
    return example if is_real and not (example.is_floating_point() or example.is_complex()) else None  # type: ignore[attr-defined,return-value]


def _with_caches(signature: Signature, module: GraphModule) -> Signature:
    """Torch-TensorRT adds an output for each, after the model's and in the graph's order."""
    inputs = {binding.name: binding for binding in signature.inputs}
    updates = module.graph.find_nodes(op="call_function", target=ops.UPDATE_CACHE)
    caches = {f"{name}_out": name for name in (str(node.all_input_nodes[0].target) for node in updates)}
    outputs = [dataclasses.replace(inputs[cache], name=output) for output, cache in caches.items()]
    return dataclasses.replace(signature, outputs=[*signature.outputs, *outputs], caches=caches)


def _completed(signature: Signature, extras: Extras) -> Signature:
    if extras.adapters is not None:
        signature = extras.adapters.held_by_engine(signature)
    if extras.inferred is not None:
        signature = extras.inferred.narrowed(signature)
    return dataclasses.replace(signature, origin=extras.origin)


def _remarks(signature: Signature, unbounded: Sequence[str]) -> list[str]:
    remarks = [
        f"{binding.name}: a dynamic axis has no max, so the engine takes {binding.describe()}."
        for binding in signature.inputs
        if binding.name in unbounded
    ]
    if signature.caches:
        remarks.append(f"The key-value cache holds {signature.context} tokens, and is updated in place.")
    if (slots := signature.slots) is not None:
        remarks.append(f"{len(slots.layers)} layers take LoRA adapters, up to rank {slots.rank} in all.")
    return remarks


def _rows(module: GraphModule, record: Record, expected: Sequence[LayerReport]) -> tuple[LayerReport, ...]:
    packed = packed_layers(module)
    rows = [
        _as_called(row, packed[name], _FOLDED) if row.weights else row for name, row in record.layers.items()
    ]
    unused = [
        _as_called(row, 0, _UNUSED)
        for row in expected
        if row.weights and not {row.name, f"{row.name}.weight"} & record.layers.keys()
    ]
    return *rows, *unused


def _as_called(row: LayerReport, calls: int, why_not: str) -> LayerReport:
    counts: dict[str, Any] = {name: getattr(row, name) and getattr(row, name) * calls for name in TRAFFIC}
    row = dataclasses.replace(row, **counts)
    return row if calls else dataclasses.replace(row, lowering="unused", note=why_not)
