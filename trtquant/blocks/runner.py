"""``Runner``: what Dynamo calls in place of a block's graph. It binds the tensors to a plan and runs it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from trtquant.backend import installed
from trtquant.backend.symbols import NUMBERS, Point, value_at
from trtquant.backend.torch_trt import FLAVOUR, VERSION
from trtquant.blocks import exporting, first_call
from trtquant.blocks.graph import BlockGraph, expression_of, is_alias
from trtquant.blocks.plans import Plan, Plans
from trtquant.core.devices import untouched_zeros
from trtquant.core.errors import InputError, TrtQuantError
from trtquant.runtime.executor import Executor

_KEPT_CALLS = 64


class NeedsOriginals(Exception):
    """The graph may write to an input, and some inputs are copies. Nothing has run yet."""


@dataclass
class Backend:
    """The Dynamo backend of one model. Whoever calls a block holds a lock, and sets ``block`` first."""

    plans: Plans
    fallback: bool
    verify: bool
    advice: str = "To leave such blocks to PyTorch, pass fallback=True."
    block: tuple[str, str] = ("model", "graph")
    """The name and the class name of the block that is running."""
    has_copies: bool = False
    """Whether some of the running block's inputs are copies of those that its caller passed."""
    is_rehearsal: bool = False
    """Whether to return zeros in place of running the plans."""
    used: dict[str, dict[Plan, None]] = field(default_factory=dict)
    """For each block, the plans that it has used, with the latest last."""
    in_pytorch: dict[str, str] = field(default_factory=dict)
    """For each block that has run in PyTorch, why it has."""

    def __call__(self, module: GraphModule, examples: Sequence[Any]) -> "Runner":
        return Runner(self, BlockGraph(module))

    def left_to_pytorch(self, reason: str) -> None:
        name = self.block[0]
        if reason not in self.in_pytorch.values():
            warnings.warn(f"{name} and the blocks like it run in PyTorch: {reason}", stacklevel=1)
        self.in_pytorch[name] = reason


class Runner:
    def __init__(self, backend: Backend, graph: BlockGraph) -> None:
        self._backend, self._graph, self._sizes = backend, graph, list(graph.sizes.values())
        self._calls: dict[tuple[int, ...], _Call | str] = {}
        """By the dynamic sizes, how to run a call, or else why it is left to PyTorch."""

    def __call__(self, *args: Any) -> Sequence[Any]:
        backend, sizes = self._backend, tuple([size.of(args) for size in self._sizes])
        if (call := self._calls.get(sizes)) is None:
            if len(self._calls) >= _KEPT_CALLS:
                del self._calls[next(iter(self._calls))]
            call = self._calls[sizes] = self._prepared(args)
        if backend.has_copies and (isinstance(call, str) or call.written or self._graph.written_by_layout):
            raise NeedsOriginals
        if isinstance(call, str):
            backend.left_to_pytorch(call)
            results: Sequence[Any] = self._graph.module.forward(*args)
            return results
        used = backend.used.setdefault(backend.block[0], {})
        used[call.plan] = used.pop(call.plan, None)
        try:
            if backend.is_rehearsal:
                return call.zeros(args)
            if call.plan.is_verified or backend.plans.simulate or not backend.verify:
                return call.run(args)
            return self._verified(call, args)
        except TrtQuantError as error:
            error.args = (f"{backend.block[0]}: {error}",)
            raise

    def _prepared(self, args: Sequence[Any]) -> "_Call | str":
        backend, plans = self._backend, self._backend.plans
        if not (plans.simulate or backend.is_rehearsal):
            installed.check_can_run(str(plans.target), FLAVOUR, VERSION, None)
        try:
            return _Call(plans.for_call(self._graph, args, *backend.block), self._graph, args)
        except TrtQuantError as error:
            if backend.fallback:
                return str(error)
            error.args = (f"{backend.block[0]}: {error} {backend.advice}".strip(),)
            raise

    def _verified(self, call: "_Call", args: Sequence[Any]) -> Sequence[Any]:
        cache, entry = self._backend.plans.cache, call.plan.entry
        assert entry is not None
        gpu = first_call.gpu_name(call.device)
        if not cache.is_verified(entry, gpu):
            verdict = first_call.compare(
                self._backend.block[0], self._graph.module, args, call.written, call.run
            )
            if verdict is first_call.Verdict.EQUAL:
                cache.mark_verified(entry, gpu)
            elif verdict is first_call.Verdict.TRY_AGAIN:
                return call.run(args)
        call.plan.is_verified = True
        return call.run(args)


class _Call:
    """Where each of a plan's inputs and outputs is in a call of the graph, at one set of sizes."""

    def __init__(self, plan: Plan, graph: BlockGraph, args: Sequence[Any]) -> None:
        self.plan, self._graph, signature = plan, graph, plan.signature
        self.device = graph.device
        flat = graph.flat_inputs(args)
        positions = {exporting.input_path(position): position for position in range(len(flat))}
        sources = {name: path for path, name in signature.paths.items()} | signature.operands
        self._inputs: dict[str, int] = {}
        self._fixed: dict[str, int] = {}
        self._rulers: dict[str, Tensor] = {}
        for name, path in sources.items():
            if (position := positions[path]) >= len(graph.tensors):
                self._rulers[name] = flat[position]
                continue
            place = graph.tensors[position]
            # Dynamo's guards hold the dtype, device, shape and strides of such a tensor.
            x = graph.values[place]
            is_static = all(isinstance(expression_of(n), int) for n in (*x.shape, *x.stride()))
            is_fixed = (is_static or place in graph.adapters) and args[place].is_contiguous()
            is_plain = x.device == self.device and name not in signature.carried and not x.is_neg()
            (self._fixed if is_fixed and is_plain else self._inputs)[name] = place
        self._results, written = exporting.output_names(signature)
        self.written = {graph.tensors[position]: name for position, name in written.items()}
        # The plan has one output for a value and its clones. Each of those must get memory of its own.
        holders = [(name, graph.values[place]) for place, name in self.written.items()]
        self._clones = []
        for position, (output, y) in enumerate(zip(self._results, graph.results, strict=True)):
            if output and not is_alias(next((x for name, x in holders if name == output), y), y):
                self._clones.append(position)
            holders += [(output, y)] if output else []
        point = graph.point(args)
        self._numbers = [None if isinstance(y, Tensor) else _number(y, point) for y in graph.results]

    def run(self, args: Sequence[Any]) -> list[Any]:
        signature, executor = self.plan.signature, self._executor
        if self.written:
            self._refuse_overlap(args)
        inputs = {name: args[place] for name, place in self._inputs.items()} | self._rulers
        fixed = dict(zip(self._fixed, map(args.__getitem__, self._fixed.values()), strict=True))
        if executor.device != self.device:
            self._check_device(executor.device)
            inputs, fixed = inputs | fixed, {}
        if signature.carried:
            outputs = signature.from_engine(executor(signature.to_engine(inputs), fixed))
        else:
            outputs = executor(inputs, fixed)
        if executor.device != self.device:
            outputs = {name: y.to(self.device) for name, y in outputs.items()}
        for place, name in self.written.items():
            outputs[name] = args[place].copy_(outputs[name])
        results: list[Any] = [
            outputs[name] if name else n for name, n in zip(self._results, self._numbers, strict=True)
        ]
        for position in self._clones:
            results[position] = results[position].clone()
        return results

    @property
    def _executor(self) -> Executor:
        """An engine loads onto the current GPU, which need not be the one that the inputs are on."""
        if self.device.type != "cuda" or self.device.index == torch.cuda.current_device():
            return self.plan.executor
        with torch.cuda.device(self.device):
            return self.plan.executor

    def zeros(self, args: Sequence[Any]) -> list[Any]:
        """Results of the right shapes. If a size depends on data, the graph has to run in PyTorch."""
        point = self._graph.point(args)

        def like(y: Tensor) -> Tensor:
            return untouched_zeros([_number(n, point) for n in y.shape], y.dtype, y.device)

        try:
            pairs = zip(self._graph.results, self._numbers, strict=True)
            return [like(y) if isinstance(y, Tensor) else number for y, number in pairs]
        except KeyError:
            return list(self._graph.module.forward(*first_call.with_copies(args, self.written)))

    def _check_device(self, device: torch.device) -> None:
        """Only the simulator, which is on the CPU, takes tensors from another device."""
        if self.plan.lowered is None:
            raise InputError(
                f"the block's inputs are on {self.device}, but its engine is on {device}. Move the model and "
                f'its inputs there, as with pipe.to("{device}").'
            )

    def _refuse_overlap(self, args: Sequence[Any]) -> None:
        """The plan reads all its inputs before the writes, so it would miss a write through another input."""
        for place in self.written:
            others = (args[other] for other in self._graph.tensors if other != place)
            if any(_may_overlap(args[place], other) for other in others):
                raise InputError(
                    "the block writes in place to an input that shares memory with another input. Pass it a "
                    "clone of one of them."
                )


def _number(value: Any, point: Point) -> Any:
    return value_at(value.node.expr, point) if isinstance(value, NUMBERS) else value


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    return is_alias(a, b) and bool(
        torch._C._dynamo.guards.compute_overlapping_tensors([a, b], symbolic=False)
    )
