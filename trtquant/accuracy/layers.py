"""Compares each quantized layer by itself, so that a failed check can name the layer at fault.

Hooks on the reference record each layer's input and output. The simulator then runs trtquant's version of the
layer on that same input, which keeps the rounding of earlier layers out of the comparison. A linear layer is
cut out of the network that is being checked, and any other module is lowered by itself. A layer that the
model never calls as a module, or that cannot be lowered alone, is compared as part of the nearest module that
contains it.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtquant.accuracy import libraries, limits
from trtquant.accuracy.error_sums import ErrorSums
from trtquant.accuracy.reference import Reference
from trtquant.accuracy.result_rows import Figures, LayerCheck, OutputCheck
from trtquant.compiler import pipeline
from trtquant.compiler.lowered import Lowered
from trtquant.converters.lowerings.int4_planes import Int4Planes
from trtquant.core.errors import SimulationError, TrtQuantError
from trtquant.core.logs import progress
from trtquant.core.options import Options
from trtquant.core.wording import some
from trtquant.manifest.report import LayerReport
from trtquant.manifest.signature import dtype_name
from trtquant.network.layers import Network
from trtquant.network.simulator import simulate
from trtquant.network.values import TORCH_TYPES
from trtquant.ops.modules import PackedLinear

Call = tuple[tuple[Any, ...], dict[str, Any]]
_FIGURES = ("relative_l2", "max_error", "cosine", "equal", "problem")
_ONLY_QUANTIZING = {
    *("tensorrt.quantize_op", "tensorrt.dynamic_block_quantize_op"),
    *(f"aten.{op}" for op in ("clone", "contiguous", "to", "view", "reshape")),
}


class LayerChecks:
    """Collects the errors of the layers over the runs of one reference.

    A *row* is one layer in the lowering's report, and a *path* is the name of a module in the reference.
    ``prepared`` is None for an exported program, in which only linear layers can be compared separately.
    """

    def __init__(self, lowered: Lowered, prepared: nn.Module | None, reference: Reference) -> None:
        self.lowered, self.is_float32 = lowered, reference.kind == "dequantized"
        self.prepared = {} if prepared is None else dict(prepared.named_modules())
        self.modules = dict(reference.module.named_modules())
        rows = [row for row in lowered.report.layers if row.lowering not in ("unused", "unquantized")]
        self.rows_in: dict[str, list[LayerReport]] = defaultdict(list)
        """For each path, the rows at or below that module."""
        self.owners: dict[str, str] = {}
        """For each row, the path of the innermost module that contains it."""
        for row in rows:
            for path in _ancestors(re.sub(r"#\d+$", "", row.name)):
                if path in self.modules:
                    self.owners.setdefault(row.name, path)
                    self.rows_in[path].append(row)
        self.compared_in: dict[str, str] = {}
        """For each row, the path of the module in which it was compared."""
        self.sums: dict[str, dict[object, ErrorSums]] = defaultdict(lambda: defaultdict(ErrorSums))
        self.dtypes: dict[str, str | None] = {}
        """For each compared module, its dtype if both sides quantized the same input, or else None."""
        self.got_values = set[str]()
        self._group = ""
        self._alone: dict[tuple[str, str], Lowered | None] = {}

    @contextmanager
    def watching(self, group: str) -> Iterator[None]:
        """Hooks the layers for one call of the reference. The errors of calls in one ``group`` are summed."""
        self._group = group
        calls: dict[str, list[Call]] = defaultdict(list)
        counts = Counter[str]()

        def before(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            with _outside_reference():
                calls[path].append(pytree.tree_map_only(Tensor, _snapshot, (args, kwargs)))

        def after(path: str, module: nn.Module, args: Any, result: Any) -> None:
            with _outside_reference():
                self._visit(path, counts[path], calls[path].pop(), result)
            counts[path] += 1

        with ExitStack() as hooks:
            for path in list(self.rows_in):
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
                if dtype is not None and not self.is_float32:
                    allowed = limits.for_one_layer(rows, dtype)
                else:
                    allowed = limits.for_module(self.rows_in[path])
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
                    **{name: getattr(worst, name) for name in _FIGURES},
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
        expected = _tensors(pytree.tree_map(libraries.plain, result))
        inputs = _tensors(call)
        if (cut := self._cut(path, count, inputs, expected)) is not None:
            x = inputs[0].to(TORCH_TYPES[cut.inputs[0].dtype])
            actual: list[Tensor] | None = list(simulate(cut, {cut.inputs[0].name: x}).values())
            dtype: str | None = dtype_name(x.dtype)
        else:
            actual = self._lowered_alone(path, call) if path else None
            dtype = dtype_name(actual[0].dtype) if actual and self._quantizes_once(path) else None
        if actual and len(actual) == len(expected):
            self.compared_in.update((row.name, path) for row in rows)
            self.dtypes[path] = dtype
            for i, pair in enumerate(zip(actual, expected, strict=True)):
                self.sums[path][self._group, i].add(*pair)
            if any(not x.is_floating_point() or x.any() for x in inputs) or not inputs:
                self.got_values.add(path)

    def _quantizes_once(self, path: str) -> bool:
        """Whether the module is a single layer, whose only activation quantizer is on its input.

        An output quantizer or a second layer gets values that already differ by rounding between the two
        sides, so it needs a wider limit.
        """
        rows = self.rows_in[path]
        rest = [row for row in rows if not row.name.endswith((".input", "input_quantizer"))]
        return len(rest) <= 1 and all(self.owners[row.name] == path for row in rest)

    def _cut(self, path: str, count: int, inputs: list[Tensor], outputs: list[Tensor]) -> Network | None:
        """The part of the network that computes this call, if the module is only a linear layer."""
        if self.prepared:
            module = self.prepared.get(path)
            if type(module) is not PackedLinear or module._forward_hooks or module._forward_pre_hooks:
                return None
        elif not _is_linear(self.modules[path]) or not all(row.weights for row in self.rows_in[path]):
            return None
        if len(inputs) != 1 or len(outputs) != 1:
            return None
        cuts = [cut for cut in self._cuts.get(path or "model", ()) if cut.inputs[0].fits(inputs[0].shape)]
        return cuts[count % len(cuts)] if cuts else None

    @functools.cached_property
    def _cuts(self) -> Mapping[str, list[Network]]:
        cuts = defaultdict(list)
        # The simulator refuses a network with a loop, which a GPU can run. Its layers are lowered alone.
        with suppress(SimulationError):
            for name, cut in self.lowered._layers.cuts():
                cuts[re.sub(r"#\d+$", "", name)].append(cut)
        return cuts

    def _lowered_alone(self, path: str, call: Call) -> list[Tensor] | None:
        """Lowers one module by itself and simulates the call. Returns None if that is not possible."""
        if (module := self.prepared.get(path)) is None:
            return None
        if self.is_float32:
            dtype = _float_type(module) or _float_type(self.prepared[""]) or torch.float32
            call = pytree.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, call)
        leaves = pytree.tree_leaves(call)
        key = path, repr([(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves])
        try:
            if key not in self._alone:
                self._alone[key] = None
                # Force the lowering that the layer has in the whole network. That choice depends on the
                # fewest rows that the input can have, and this call may have more.
                planes = [row.lowering == Int4Planes.name for row in self.rows_in[path] if row.weights]
                example = pipeline.Example(module, *call, None, least_rows=1 if all(planes) else None)
                options = Options(
                    target=self.lowered.report.target, prefer="speed" if any(planes) else "size"
                )
                self._alone[key] = pipeline.lower(example, options)[0]
            lowered = self._alone[key]
            return None if lowered is None else _tensors(lowered.simulate(*call[0], **call[1]))
        except TrtQuantError:  # The layer is compared in the enclosing module, and a note says so.
            return None


def _float_type(module: nn.Module) -> torch.dtype | None:
    for child in module.modules():
        for dtype in (getattr(child, "_dtype", None), *(p.dtype for p in child.parameters(recurse=False))):
            if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
                return dtype
    return None


@contextmanager
def _outside_reference() -> Iterator[None]:
    """Suspends the reference's function modes and progress messages while a hook runs trtquant's code."""
    with libraries.paused(), ExitStack() as stack:
        stack.callback(progress.removeFilter, _drop_record)
        progress.addFilter(_drop_record)
        yield


def _drop_record(record: object) -> bool:
    """A logging filter. Lowering a single module is not a step that the user needs to see."""
    return False


def _ancestors(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _snapshot(x: Tensor) -> Any:
    """A plain copy of an input, since the module may write into the original."""
    return libraries.plain(x).detach().clone()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_linear(module: nn.Module) -> bool:
    """Whether a module of an unflattened program is one linear op, with at most a quantizer before it."""
    steps = _steps(module)
    return steps[:1] in (["aten.linear"], ["trtquant.linear"]) and _ONLY_QUANTIZING.issuperset(steps[1:])


def _steps(module: Any) -> list[str]:
    """The ops on the way from a module's result back to its input, following each op's first operand."""
    steps, sources = [], module.graph.output_node().all_input_nodes if hasattr(module, "graph") else []
    while sources and (node := sources[0]).op.startswith("call"):
        if node.op == "call_module":
            steps += _steps(module.get_submodule(node.target))
        else:
            steps.append(str(node.target).rpartition(".")[0])
        sources = node.all_input_nodes
    return steps
