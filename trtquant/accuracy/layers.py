"""Compares each quantized layer by itself, so that a failed check can name the layer at fault.

Hooks on the reference record each layer's input and output. trtquant's version of the layer then runs on that
same input, which keeps the rounding of earlier layers out of the comparison. A layer that the model never
calls as a module, or that cannot run alone, is compared as part of the nearest module that contains it.
"""

import functools
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtquant.accuracy import libraries, limits
from trtquant.accuracy.error_sums import ErrorSums
from trtquant.accuracy.input_costs import InputCosts
from trtquant.accuracy.reference import Reference
from trtquant.accuracy.result_rows import Figures, LayerCheck, OutputCheck
from trtquant.accuracy.samples import Sample
from trtquant.core.logs import progress
from trtquant.core.wording import some
from trtquant.manifest.report import LayerReport
from trtquant.manifest.signature import dtype_name

Call = tuple[tuple[Any, ...], dict[str, Any]]
Alone = tuple[list[Tensor], str | None]
"""A module's results, and its dtype if both sides quantized the same input."""
FIGURES = ("relative_l2", "max_error", "cosine", "equal", "problem")


class LayerChecks(ABC):
    """Collects the errors of the layers over the runs of one reference.

    A *row* is one layer in the lowering's report, and a *path* is the name of a module in the reference.
    ``prepared`` is None for an exported program, in which only linear layers can be compared separately.
    """

    has_same_codes = True
    """Whether the network computes an input's codes in the library's order, so that ties fall alike."""

    def __init__(self, rows: Iterable[LayerReport], prepared: nn.Module | None, reference: Reference) -> None:
        self.reference, self.is_float32 = reference, reference.kind == "dequantized"
        self.prepared = {} if prepared is None else dict(prepared.named_modules())
        self.modules = dict(reference.module.named_modules())
        rows = [row for row in rows if row.lowering not in ("unused", "unquantized")]
        self.rows_in: dict[str, list[LayerReport]] = defaultdict(list)
        """For each path, the rows at or below that module."""
        self.owners: dict[str, str] = {}
        """For each row, the path of the innermost module that contains it."""
        for row in rows:
            for path in ancestors(re.sub(r"#\d+$", "", row.name)):
                if path in self.modules:
                    self.owners.setdefault(row.name, path)
                    self.rows_in[path].append(row)
        self.input_costs = InputCosts(rows, self.modules)
        self.compared_in: dict[str, str] = {}
        """For each row, the path of the module in which it was compared."""
        self.sums: dict[str, dict[object, ErrorSums]] = defaultdict(lambda: defaultdict(ErrorSums))
        self.dtypes: dict[str, str | None] = {}
        """For each compared module, its dtype if both sides quantized the same input, or else None."""
        self.got_values = set[str]()
        self.is_muted = False
        """Set while a part of the reference runs again with noise."""
        self._group = ""

    @abstractmethod
    def _run_alone(self, path: str, count: int, call: Call, expected: list[Tensor]) -> Alone | None:
        """Runs trtquant's version of a module, if it can. ``count`` is the number of its earlier calls."""

    def _watched(self, sample: Sample) -> list[str]:
        """The paths of the modules that may be compared for this sample."""
        return list(self.rows_in)

    @contextmanager
    def watching(self, sample: Sample) -> Iterator[None]:
        """Hooks the layers for one call of the reference. The errors of one group of samples are summed."""
        self._group = sample.group
        calls: dict[str, list[Call]] = defaultdict(list)
        counts = Counter[str]()

        def before(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            if not self.is_muted:
                with libraries.paused():
                    calls[path].append(pytree.tree_map_only(Tensor, _snapshot, (args, kwargs)))

        def after(path: str, module: nn.Module, args: Any, result: Any) -> None:
            if not self.is_muted:
                self.input_costs.measure(path, module, *calls[path][-1])
                with self.reference.suspended(), _quietly():
                    self._visit(path, counts[path], calls[path].pop(), result)
                counts[path] += 1

        with ExitStack() as hooks:
            for path in self._watched(sample):
                module, enter = self.modules[path], functools.partial(before, path)
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(functools.partial(after, path)))
            yield

    @property
    def got_only_zeros(self) -> list[str]:
        """The layers whose input was always zero, so that even a wrong weight would have passed."""
        return [path or "model" for path in self.dtypes if path not in self.got_values]

    @property
    def rows_by_module(self) -> dict[str, list[LayerReport]]:
        """The rows, grouped by the module in which they were compared. The whole model has the rest."""
        grouped = defaultdict(list)
        for row in self.rows_in[""]:
            grouped[self.compared_in.get(row.name, "")].append(row)
        return grouped

    def results(self, whole: Sequence[OutputCheck], limit: float | None) -> list[LayerCheck]:
        """One result for each compared module, with the worst first.

        Layers that could not be compared in any module are reported as ``model``, which passes if the outputs
        in ``whole`` do. ``limit`` is the user's ``layer`` limit, and replaces every default.
        """
        found = {path: [sums.figures() for sums in parts.values()] for path, parts in self.sums.items()}
        checks = []
        for path, rows in self.rows_by_module.items():
            worst: Figures
            if path in found:
                dtype, worst = self.dtypes[path], max(found[path], key=lambda part: part.badness)
                costs, inside = self.input_costs, self.rows_in[path]
                allowed = limits.for_cost(costs.of(inside))
                if dtype is not None and not self.is_float32:
                    own = costs.unmeasured(rows)
                    allowed += limits.for_one_layer(own, dtype, has_same_codes=self.has_same_codes)
                else:
                    allowed += limits.for_module(costs.unmeasured(inside))
                passed = not limits.breaches(worst, {"relative_l2": allowed})
            else:
                worst = max(whole, key=lambda output: (not output.passed, output.badness))
                allowed, passed = worst.limits.get("relative_l2", 0.0), worst.passed
            if limit is not None:
                allowed, passed = limit, not limits.breaches(worst, {"relative_l2": limit})
            others = [row.name for row in rows if self.owners[row.name] != path]
            checks.append(
                LayerCheck(
                    name=path or "model",
                    format=", ".join(dict.fromkeys(row.format for row in rows)),
                    bytes=sum(row.nbytes for row in rows),
                    limit=allowed,
                    passed=passed,
                    note=f"It includes {some(others)}, which cannot be compared alone." if others else "",
                    **{name: getattr(worst, name) for name in FIGURES},
                )
            )
        return sorted(checks, key=lambda check: (check.passed, -check.badness))

    def _remaining_rows(self, path: str) -> list[LayerReport]:
        """The rows at or below ``path`` that have not been compared in a module further down."""
        return [row for row in self.rows_in[path] if len(self.compared_in.get(row.name, "")) <= len(path)]

    def _visit(self, path: str, count: int, call: Call, result: Any) -> None:
        """Compares one call of a module of the reference. ``count`` is the number of its earlier calls."""
        if not (rows := self._remaining_rows(path)):
            return
        expected, inputs = tensors(pytree.tree_map(libraries.plain, result)), tensors(call)
        actual, dtype = self._run_alone(path, count, call, expected) or ([], None)
        if actual and len(actual) == len(expected):
            self.compared_in.update((row.name, path) for row in rows)
            self.dtypes[path] = dtype
            for i, pair in enumerate(zip(actual, expected, strict=True)):
                self.sums[path][self._group, i].add(*pair)
            if any(not x.is_floating_point() or x.any() for x in inputs) or not inputs:
                self.got_values.add(path)

    def _in_own_type(self, path: str, call: Call) -> Call:
        """The call for trtquant's module, which is not in float32 as the dequantized reference is."""
        if self.is_float32:
            dtype = _float_type(self.prepared[path]) or _float_type(self.prepared[""]) or torch.float32
            call = pytree.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, call)
        return call

    def _with_dtype(self, path: str, actual: list[Tensor]) -> Alone:
        return actual, dtype_name(actual[0].dtype) if actual and self._quantizes_once(path) else None

    def _quantizes_once(self, path: str) -> bool:
        """Whether the module is a single layer, whose only activation quantizer is on its input.

        An output quantizer or a second layer gets values that already differ by rounding between the two
        sides, so it needs a wider limit.
        """
        rows = self.rows_in[path]
        rest = [row for row in rows if not row.name.endswith((".input", "input_quantizer"))]
        return len(rest) <= 1 and all(self.owners[row.name] == path for row in rest)


def _float_type(module: nn.Module) -> torch.dtype | None:
    for child in module.modules():
        for dtype in (getattr(child, "_dtype", None), *(p.dtype for p in child.parameters(recurse=False))):
            if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
                return dtype
    return None


@contextmanager
def _quietly() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(progress.removeFilter, _drop_record)
        progress.addFilter(_drop_record)
        yield


def _drop_record(record: object) -> bool:
    """A logging filter. Lowering a single module is not a step that the user needs to see."""
    return False


def ancestors(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _snapshot(x: Tensor) -> Any:
    """A plain copy of an input, since the module may write into the original."""
    return libraries.plain(x).detach().clone()


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
