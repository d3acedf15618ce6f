"""A model as a TensorRT network, ready to be simulated or built."""

import dataclasses
import json
import logging
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from trtquant import mapping, resources, structure
from trtquant.backend import boundary, builder, definition, overheads, ranges
from trtquant.backend.builder_log import BuilderLog, capture_log
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.export import Call
from trtquant.backend.torch_trt import FLAVOUR, VERSION, trt
from trtquant.converters.rewrite import Record, packed_layers
from trtquant.engine.engine import Engine
from trtquant.engine.manifest import Manifest, TensorRT
from trtquant.errors import BuildError, InputError
from trtquant.network import onnx
from trtquant.network.layers import Network
from trtquant.network.reading import read_network
from trtquant.network.simulator import simulate
from trtquant.options import Prefer
from trtquant.planning import layer_tag
from trtquant.report import TRAFFIC, LayerReport, Report, decoded_each_run, read_once, some
from trtquant.signature import Signature
from trtquant.target import Target

progress = logging.getLogger("trtquant.progress")

# The builder pads and rearranges constants. Decoding even FP8 weights would double them.
_GROWTH, _SLACK = 1.5, 2 << 20
_FOLDED = "Its input is a constant, so the engine holds its result and not its weight."
_UNUSED = "The model did not call this layer, so it is not in the engine."


class Lowered:
    """It comes from ``trtquant.lower``."""

    def __init__(self, _definition: definition.Definition, _signature: Signature, _report: Report) -> None:
        self._definition, self._signature, self._report = _definition, _signature, _report

    @property
    def network(self) -> Any:
        """The ``tensorrt.INetworkDefinition``. It points into this object's memory, so keep both."""
        return self._definition.network

    @property
    def report(self) -> Report:
        """Without the figures that only the builder can give."""
        return self._report

    def simulate(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Runs that very network on the CPU, and returns what the model's forward returns."""
        outputs = simulate(self._layers, self._signature.bind(inputs, kwargs))
        return structure.restore(self._signature.returns, outputs)

    def build(self) -> Engine:
        """Runs TensorRT's builder in this process. The plan goes to a temporary file, and is mapped."""
        return self._build(resources.temporary_directory())

    def _build(self, directory: Path) -> Engine:
        progress.info("Building the engine")
        target = Target.parse(self._report.target)
        builder.check_can_build(target)
        self._needs.require(directory)
        try:
            with tempfile.TemporaryFile(dir=directory) as file:
                log = builder.build_plan(self._definition, target, file)
                plan, checksum = mapping.MappedBytes.of(file), mapping.checksum(file)
        except OSError as error:
            raise BuildError(
                f"{directory}: could not write the plan ({error.strerror}). {resources.MORE_DISK}"
            ) from error
        report = self._measured(len(plan), log)
        self._check_size(report)
        return Engine(
            Manifest(str(target), TensorRT(FLAVOUR, VERSION), checksum, self._signature, report), plan
        )

    def _write_onnx(self, path: Path) -> None:
        progress.info("Writing the ONNX file")
        ranges = {
            b.name: {"min": b.min_shape, "opt": b.opt_shape, "max": b.max_shape}
            for b in self._signature.inputs
        }
        properties = {"target": self._report.target, "input_shapes": json.dumps(ranges)}
        onnx.write(self._layers, path, properties)

    @property
    def _needs(self) -> resources.Needs:
        return resources.Needs(self._definition.constant_bytes, 0, len(self._report.layers))

    @cached_property
    def _layers(self) -> Network:
        with capture_log(quiet=True):  # TensorRT warns of each attribute that an input overrides.
            return read_network(trt, self.network, self._definition, self._definition.marks)

    def _measured(self, plan_bytes: int, log: BuilderLog) -> Report:
        return dataclasses.replace(
            self._report,
            layers=tuple(_as_built(row, log) for row in self._report.layers),
            plan_bytes=plan_bytes,
            weight_bytes=log.totals.get("Weights"),
            scratch_bytes=log.totals.get("Activation"),
            kernels=None if log.kernels is None else len(log.kernels),
        )

    def _check_size(self, report: Report) -> None:
        planned = self._definition.constant_bytes
        if report.weight_bytes is not None and report.weight_bytes > _GROWTH * planned + _SLACK:
            unfused = [row.name for row in report.layers if row.weights and not row.fused]
            raise BuildError(
                f"TensorRT grew {planned / 1e6:.1f} MB of weights to {report.weight_bytes / 1e6:.1f} MB, "
                f"so it has decoded some while building (not fused: {some(unfused) or 'none'}). "
                "Leave those layers unquantized, and report this as a fault in trtquant."
            )


def _as_called(row: LayerReport, calls: int, why_not: str) -> LayerReport:
    counts: dict[str, Any] = {name: getattr(row, name) and getattr(row, name) * calls for name in TRAFFIC}
    row = dataclasses.replace(row, **counts)
    return row if calls else dataclasses.replace(row, lowering="unused", note=why_not)


def _as_built(row: LayerReport, log: BuilderLog) -> LayerReport:
    tag = layer_tag(row.name)
    fused, note = log.fused(tag, row.weights), ""
    if log.folded(tag, row.weights):
        note = "TensorRT decoded this weight while building, so the plan holds it dense."
        row = read_once(row, row.fp16_bytes)
    elif fused and row.bytes_read and row.bytes_written:
        row = read_once(row, row.bytes_read - row.bytes_written)
    elif fused is False and row.lowering.endswith("_matmul") and row.bytes_read is not None:
        note = "TensorRT did not fuse this layer, so its weight is decoded on every run."
        row = decoded_each_run(row, row.fp16_bytes or 0)
    return dataclasses.replace(row, fused=fused, note=f"{row.note} {note}".strip())


def lower_program(
    program: ExportedProgram,
    call: Call,
    target: Target,
    prefer: Prefer,
    expected: Sequence[LayerReport],
    notes: Sequence[str],
) -> Lowered:
    """``expected`` is what ``prepare`` found, which the graph may not all reach."""
    record = Record(target, prefer)
    # Torch-TensorRT draws random example tensors, which must not move the caller's generator.
    with answering_device_queries(target), torch.random.fork_rng(devices=[]), overheads.trimmed():
        progress.info("Lowering the graph")
        settings = definition.default_settings()
        module = definition.decompose(program, settings)
        boundary.check_boundary(module)
        builder.check_types(module, target)
        record.pack(module, settings)
        module = definition.run_passes(module, settings)
        if not record.layers:
            raise InputError(
                "nothing quantized takes part in this call, so the engine would be an ordinary dense one. "
                "Quantize the model first, or use torch_tensorrt.compile."
            )
        signature = boundary.flatten_boundary(
            module, program.call_spec.out_spec, call.parameters, call.leaves
        )
        progress.info("Defining the network")
        names = [binding.name for binding in signature.outputs]
        network = definition.define(module, ranges.input_specs(module), settings, names)
    signature = dataclasses.replace(signature, data_dependent=network.is_data_dependent)
    packed = packed_layers(module)
    rows = [
        _as_called(row, packed[name], _FOLDED) if row.weights else row for name, row in record.layers.items()
    ]
    unused = [
        _as_called(row, 0, _UNUSED)
        for row in expected
        if row.weights and not {row.name, f"{row.name}.weight"} & record.layers.keys()
    ]
    unbounded = boundary.unbounded_inputs(module)
    limits = [
        f"{binding.name}: a dynamic axis has no max, so the engine takes {binding.describe()}."
        for binding in signature.inputs
        if binding.name in unbounded
    ]
    report = Report(str(target), (*rows, *unused), notes=(*notes, *limits))
    return Lowered(network, signature, report)
