"""Exports a block's graph again, with tensors as its only inputs, and lowers it to a network.

Dynamo's own guards cannot be extended once it has traced, and a plan from the cache is never lowered at all.
So the plan gets symbolic sizes of its own, and its signature holds the conditions that lowering puts on them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from trtquant.backend.export import Call
from trtquant.backend.input_sizes import InputSizes
from trtquant.backend.symbols import evaluated
from trtquant.blocks.graph import BlockGraph, expression_of
from trtquant.blocks.ladder import Ranges
from trtquant.compiler.lowered import Lowered
from trtquant.compiler.to_network import Extras, lower_program
from trtquant.core.devices import cpu_by_default
from trtquant.core.errors import BuildError
from trtquant.core.target import Target
from trtquant.manifest.result_structure import restore
from trtquant.manifest.signature import Signature


def input_path(position: int) -> str:
    """The path, in a plan's signature, of one of ``BlockGraph.flat_inputs``."""
    return f"x_{position}"


def output_names(signature: Signature) -> tuple[list[str | None], dict[int, str]]:
    """The plan's output for each result that is a tensor, and for each flat input that is written to."""
    results, written = restore(signature.returns, {b.name: b.name for b in signature.outputs})
    return list(results), written


class _Flat(nn.Module):
    """Takes ``BlockGraph.flat_inputs``. Returns the results, and the new values of the written inputs."""

    def __init__(self, graph: BlockGraph, count: int) -> None:
        super().__init__()
        self._graph, self._count = graph, count
        self.written: set[int] = set()

    def forward(self, *x: Tensor) -> tuple[list[Tensor | None], dict[int, Tensor]]:
        graph = self._graph
        inputs = [tensor.clone() if i in self.written else tensor for i, tensor in enumerate(x)]
        versions = [tensor._version for tensor in inputs]
        args: dict[int, Any] = dict(zip([*graph.tensors, *graph.rulers], inputs, strict=True))
        args |= {place: args[place].size(0) for place in graph.rulers}
        self._fill_in_sizes(args)
        with nullcontext() if graph.autocast is None else torch.autocast(graph.device.type, graph.autocast):
            results = graph.module.forward(*map(args.get, range(self._count)))
        self.written.update(i for i, tensor in enumerate(inputs) if tensor._version != versions[i])
        return [y if isinstance(y, Tensor) else None for y in results], {i: inputs[i] for i in self.written}

    def _fill_in_sizes(self, args: dict[int, Any]) -> None:
        """Supplies the integers that are sizes of axes, and tells export which sizes Dynamo found equal."""
        graph = self._graph
        sizes = {
            e: args[s.place] if s.axis is None else args[s.place].size(s.axis) for e, s in graph.sizes.items()
        }
        for place, value in graph.values.items():
            if place not in args:
                args[place] = sizes[e] if (e := expression_of(value)) in sizes else int(e)
            for axis, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
                if (expression := expression_of(size)) in sizes:
                    torch._check(args[place].size(axis) == sizes[expression])
        symbols = {expression: size for expression, size in sizes.items() if expression.is_Symbol}
        for expression, size in sizes.items():
            if not expression.is_Symbol and expression.free_symbols <= symbols.keys():
                torch._check(size == evaluated(expression, symbols))


@contextmanager
def plain_state(graph: BlockGraph) -> Iterator[None]:
    """Leaves the caller's inference mode, autocast and default device, which would change a build."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(graph.device.type, enabled=False),
        cpu_by_default(),
    ):
        yield


def export(graph: BlockGraph, args: Sequence[Any], ranges: Ranges) -> ExportedProgram:
    """A size that ``ranges`` lacks is fixed at its value in this call."""
    _refuse_strides(graph)
    module, inputs = _Flat(graph, len(args)), tuple(map(_with_version, graph.flat_inputs(args)))
    axes = [graph.values[place].shape for place in graph.tensors]
    axes += [[graph.values[place]] for place in graph.rulers]
    shapes = (tuple({i: _dim(ranges, size) for i, size in enumerate(shape)} for shape in axes),)
    call = Call.of_module(module, inputs, {}, shapes)
    program = call.export(module, shapes)
    if module.written:  # A plan cannot write to its inputs, so this time the block gets copies of them.
        program = call.export(module, shapes)
    InputSizes(program).keep_least_of_hints(module, shapes)
    return program


def lower(program: ExportedProgram, target: Target) -> Lowered:
    return lower_program(program, Call.of_program(program, None), target, (), (), Extras(is_block=True))


def _with_version(x: Tensor) -> Tensor:
    """A contiguous alias that counts its writes, which a tensor from inference mode does not."""
    x = x.resolve_conj().resolve_neg().contiguous()
    alias = torch.empty(0, dtype=x.dtype, device=x.device)
    return alias.set_(
        x.untyped_storage(), x.storage_offset(), x.shape, torch.empty(x.shape, device="meta").stride()
    )


def _dim(ranges: Ranges, size: Any) -> Any:
    low, high = ranges.get(expression_of(size), (0, 0))
    return Dim.AUTO(min=low, max=high) if low < high else Dim.STATIC


def _refuse_strides(graph: BlockGraph) -> None:
    names = (getattr(node.target, "__name__", node.target) for node in graph.module.graph.nodes)
    if any(str(name).startswith(("as_strided", "stride", "storage_offset")) for name in names):
        raise BuildError("it uses a tensor's strides, and tensors in an engine have none.")
