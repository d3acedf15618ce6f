"""Compares each block by itself, so that errors do not add up and a failed check can name the block at fault.

While the reference runs, hooks copy the arguments of each call of a block. trtquant's block gets one such
copy, and each noise draw another. The results are what the block returns, and whatever it writes to its
arguments and buffers. Only one block's are held at a time.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.accuracy import call_copies, libraries, limits
from trtquant.accuracy.error_sums import ErrorSums
from trtquant.accuracy.layers import FIGURES, Call, ancestors
from trtquant.accuracy.noise import Noise
from trtquant.accuracy.output_limits import DRAWS, Distances, ExpectedOutput, drawn_limits
from trtquant.accuracy.reference import OwnError
from trtquant.accuracy.result_rows import BlockCheck, LayerCheck
from trtquant.accuracy.samples import Sample
from trtquant.backend.export import positional_names
from trtquant.core.wording import some

Leaves = dict[str, Any]
_PATH = "_trtquant_path"
"""The attribute by which a module of the reference, or a copy of it, is found in trtquant's model."""
_NOISY = 0.5
"""If rounding noise is over this share of what a block adds, a note says that its comparison shows little."""


@dataclasses.dataclass(frozen=True)
class Side:
    """trtquant's side of the comparison."""

    names: Sequence[str]
    model: Callable[[], AbstractContextManager[nn.Module]]
    """Gives the model for one pass."""
    device: torch.device
    dtypes: Mapping[tuple[str, str], torch.dtype]
    """The types that the blocks get from their own model, by the block's name and the path in its call."""
    in_pytorch: Mapping[str, str]


class BlockChecks:
    """Collects the errors of the blocks over the runs of one reference. ``limit`` is the user's ``block``."""

    def __init__(self, side: Side, noise: Noise, limit: float | None) -> None:
        self._side, self._noise, self._limit = side, noise, limit
        self._calls = Counter[str]()
        self._worst: dict[str, BlockCheck] = {}
        self._failures: dict[str, str] = {}
        self._adding = set[str]()
        for path, module in noise.reference.module.named_modules():
            vars(module)[_PATH] = path

    @contextmanager
    def watching(self, sample: Sample) -> Iterator[None]:
        """Hooks the blocks for one call of the reference."""
        reference, layers = self._noise.reference, self._noise.layers
        waiting: list[tuple[nn.Module, Call, Call]] = []

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if not layers.is_muted:
                with self._as_our_side():
                    saved = call_copies.copied((args, kwargs), call_copies.cloned)
                    waiting.append((call_copies.isolated(module), saved, (args, kwargs)))

        def after(name: str, module: nn.Module, args: Any, result: Any) -> None:
            if not layers.is_muted:
                earlier, saved, call = waiting.pop()
                self._visit(name, sample, model, earlier, saved, (module, call, result))

        with self._side.model() as model, ExitStack() as hooks:
            for name in self._side.names:
                block = reference.module.get_submodule(name)
                hooks.enter_context(block.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(functools.partial(after, name)))
            yield

    def results(self, layers: Sequence[LayerCheck]) -> tuple[BlockCheck, ...]:
        """A row for each block that was called, the worst first. A block fails if a layer in it does."""
        failed = {path for layer in layers if not layer.passed for path in ancestors(layer.name)}
        rows = (
            dataclasses.replace(row, calls=self._calls[name], passed=row.passed and name not in failed)
            for name, row in self._worst.items()
        )
        return tuple(sorted(rows, key=lambda row: (row.passed, -row.badness)))

    @property
    def failures(self) -> list[str]:
        if not self._calls:
            return ["Nothing was compared: the model calls none of its blocks as a module. Check the inputs."]
        return list(self._failures.values())

    @property
    def notes(self) -> list[str]:
        noisy = [name for name, row in self._worst.items() if (row.noise or 0) > _NOISY]
        remarks = {
            "not called with these inputs, so untested.": [n for n in self._side.names if not self._calls[n]],
            "changed nothing with these inputs.": [n for n in self._worst if n not in self._adding],
            "rounding is nearly as large as what the block adds, so a fault in it can be missed.": noisy,
            "left to PyTorch, so no plan was tested.": [n for n in self._worst if n in self._side.in_pytorch],
        }
        return [f"{some(names)}: {remark}" for remark, names in remarks.items() if names]

    @contextmanager
    def _as_our_side(self) -> Iterator[None]:
        with self._noise.reference.suspended():
            try:
                yield
            except Exception as error:
                raise OwnError(error) from None

    def _visit(
        self, name: str, sample: Sample, model: nn.Module, earlier: nn.Module, saved: Call, done: Any
    ) -> None:
        """``earlier`` and ``saved`` are the reference's block and its arguments before the call."""
        self._calls[name] += 1
        with self._as_our_side():
            names = positional_names(earlier, len(saved[0]))  # A packed layer may have other names.
            before, expected = _leaves(names, earlier, saved), _leaves(names, *done)
            block, call = model.get_submodule(name), self._own_call(name, model, saved)
            actual = _leaves(names, block, call, block(*call[0], **call[1]))
        with libraries.paused():
            problems, results = _differences(before, expected, actual, self._noise.step)
        outputs = {path: result.output for path, result in results.items()}
        distances = {path: result.distances for path, result in results.items()}
        draw = functools.partial(self._draw, name, earlier, saved, results)
        drawn = drawn_limits(outputs, distances, draw, DRAWS if self._limit is None else 0, {})
        judged = [result.judged(name, path, drawn.get(path), self._limit) for path, result in results.items()]
        blank = BlockCheck(name=name, calls=0, result="", limit=None, noise=None, passed=True)
        for path, problem in problems.items():
            judged.append((dataclasses.replace(blank, result=path, problem=problem, passed=False), [problem]))
        if problems or any(result.adds for result in results.values()):
            self._adding.add(name)
        for row, reasons in judged or [(blank, [])]:
            if reasons:
                self._failures.setdefault(
                    name, f"Block {name} ({sample.name}, {row.result}): {'; '.join(reasons)}."
                )
            self._worst[name] = max(self._worst.get(name, row), row, key=lambda r: (not r.passed, r.badness))

    def _own_call(self, name: str, model: nn.Module, saved: Call) -> Call:
        """A copy of the arguments for trtquant's block. A module among them becomes trtquant's own."""
        side, layers = self._side, self._noise.layers

        def convert(x: Tensor, path: str) -> Tensor:
            values: Tensor = libraries.plain(x).detach()
            dtype = side.dtypes.get((name, path), x.dtype) if layers.is_float32 else x.dtype
            return values.to(side.device if x.ndim or not x.is_cpu else x.device, dtype, copy=True)

        def counterpart(module: nn.Module) -> nn.Module:
            path = vars(module).get(_PATH)
            return module if path is None else model.get_submodule(path)

        call: Call = call_copies.copied(saved, convert, counterpart)
        return call

    def _draw(
        self, name: str, earlier: nn.Module, saved: Call, results: Mapping[str, "_Result"], seed: int
    ) -> dict[str, Tensor]:
        """Runs the reference's block again, with rounding noise."""
        with libraries.paused():
            block, call = call_copies.isolated(earlier), call_copies.copied(saved, call_copies.cloned)
        layers = self._noise.layers
        layers.is_muted = True
        try:
            with self._noise.added(block, name, seed) as draw:
                result = block(*call[0], **call[1])
        finally:
            layers.is_muted = False
        with libraries.paused():
            found = _leaves(positional_names(block, len(call[0])), block, call, result)
            drawn = {path: own.comparable(found.get(path)) for path, own in results.items()}
            return {path: draw.rounded(x, results[path].dtype) for path, x in drawn.items() if x is not None}


class _Result:
    """One tensor that a block has made, on both sides.

    Most blocks return their input plus a much smaller change. So ``relative_l2`` and the least limits are
    taken against that change, where an input has the result's shape.
    """

    def __init__(self, actual: Tensor, expected: Tensor, old: Any, inputs: list[Tensor], step: float) -> None:
        # A mask may hold infinities, and the unwritten part of a cache may hold anything.
        self._ignored = expected.isinf() & (actual == expected)
        if _is_like(old, expected):
            self._ignored |= expected.isnan() & actual.isnan() & old.isnan()
        actual, expected = (x.masked_fill(self._ignored, 0) for x in (actual, expected))
        sums = ErrorSums()
        sums.add(actual, expected)
        self.figures, self.dtype = sums.figures(), actual.dtype
        if not self.figures.problem:
            size = _norm(expected)
            bases = (x.masked_fill(self._ignored, 0) for x in inputs if _is_like(x, expected))
            added = min([size, *(_norm(expected.double() - base) for base in bases)])
            self.adds, self._share = added > 0, added / size if added else 1.0
            self.output = ExpectedOutput(expected, logits=False, step=step * self._share)
            self.distances = self.output.distances(actual)

    def comparable(self, x: Any) -> Tensor | None:
        is_like = isinstance(x, Tensor) and x.shape == self._ignored.shape
        return x.masked_fill(self._ignored, 0) if is_like else None

    def judged(
        self, name: str, path: str, drawn: Distances | None, limit: float | None
    ) -> tuple[BlockCheck, list[str]]:
        """The result's row, and the reasons why it fails. The user's ``limit`` replaces the drawn ones."""
        distances, noise = self._against_change(self.distances), self.output.noise
        if limit is None:
            allowed = self._against_change(drawn or {})
        else:
            allowed = {"relative_l2": limit, "equal": 1 - limit}
        reasons = limits.exceeded(distances, allowed)
        figures: dict[str, Any] = {figure: getattr(self.figures, figure) for figure in FIGURES}
        figures["relative_l2"] = distances.get("relative_l2")
        row = BlockCheck(
            name=name,
            calls=0,
            result=path,
            limit=allowed.get("relative_l2"),
            noise=None if noise is None else noise / self._share,
            passed=not reasons,
            **figures,
        )
        return row, reasons

    def _against_change(self, figures: Distances) -> Distances:
        return {name: x / self._share if name == "relative_l2" else x for name, x in figures.items()}


def _leaves(names: Sequence[str], block: nn.Module, call: Call, *result: Any) -> Leaves:
    """A block's arguments, its state and, if it is given, its result. Tensors are real, and on the CPU."""
    args, kwargs = call
    parts = dict(zip(names, args, strict=False)) | kwargs
    parts |= {"self": call_copies.state_of(block)} | ({"result": result[0]} if result else {})
    found = (pair for pair in call_copies.leaves(parts) if not isinstance(pair[1], nn.Module))
    return {path: real(x).cpu() if isinstance(x, Tensor) else x for path, x in found}


def real(x: Tensor) -> Tensor:
    """The values of a tensor in a type that can be compared."""
    y: Tensor = libraries.plain(x).detach()
    if y.is_complex():
        return torch.view_as_real(y.resolve_conj())
    return y.float() if y.is_floating_point() and y.element_size() == 1 else y


def _differences(
    before: Leaves, expected: Leaves, actual: Leaves, step: float
) -> tuple[dict[str, str], dict[str, _Result]]:
    """Sorts what either side has made or changed into plain faults, and tensors to measure."""
    problems, results = {}, {}
    inputs = [x for path, x in before.items() if isinstance(x, Tensor) and x.is_floating_point()]
    for path in expected | actual:
        old, want, got = (side.get(path, ...) for side in (before, expected, actual))
        # The two sides hold their weights in different buffers, so only the reference's writes to one count.
        if _is_same(want, old) and (path.startswith("self.") or _is_same(got, old)):
            continue
        if path.startswith("self.") and got is ...:
            continue
        if not (isinstance(want, Tensor) and isinstance(got, Tensor) and want.shape == got.shape):
            if not _is_same(got, want):
                problems[path] = f"it is {_shown(got)}, but in the reference it is {_shown(want)}"
        elif want.numel():
            result = _Result(got, want, old, inputs, step)
            if result.figures.problem:
                problems[path] = result.figures.problem
            else:
                results[path] = result
    return problems, results


def _is_same(new: Any, old: Any) -> bool:
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return new.shape == old.shape and bool(
            ((new == old.to(new.dtype)) | (new.isnan() & old.isnan())).all()
        )
    if isinstance(new, float) and isinstance(old, float):
        return math.isclose(new, old, rel_tol=1e-6) or (math.isnan(new) and math.isnan(old))
    return type(new) is type(old) and bool(new == old)


def _is_like(x: Any, other: Tensor) -> bool:
    return isinstance(x, Tensor) and x.shape == other.shape and other.is_floating_point()


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.double()).nan_to_num(math.inf))


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "missing" if value is ... else f"{value!r:.40}"
