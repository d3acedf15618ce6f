"""The steps that replace one node. A model repeats its layers, so each distinct call is rewritten once."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from trtquant.backend.symbols import NUMBERS, NewGuard, without_new_guards
from trtquant.converters.passes.recording import Recorder, Step
from trtquant.converters.passes.rules.registry import Unsupported, require, same
from trtquant.errors import summary


@dataclass(frozen=True)
class Template:
    inputs: list[Step]
    steps: list[Step]
    result: Any
    """A step, or a list with one for each result that the graph reads."""

    @cached_property
    def ends(self) -> set[Step]:
        """The results, and what carries those of a type that TensorRT lacks."""
        results = set(filter(None, pytree.tree_leaves(self.result)))
        return results.union(*(step.args for step in results if step.kind == "conversion"))


class Templates:
    def __init__(self, fake_mode: Any, is_constant: Callable[[Node], bool]) -> None:
        self._fake_mode, self._is_constant = fake_mode, is_constant
        self._known: dict[Hashable, Template | str] = {}

    def of(self, node: Node, sources: list[Node], items: Mapping[Any, Node]) -> Template:
        """``sources`` are the tensors that it reads, those behind ``items`` included."""
        key = self._key(node, sources)
        if key not in self._known:
            try:
                self._known[key] = self._recorded(node, sources, items)
            except Unsupported as error:
                self._known[key] = str(error)
            except NewGuard as guard:
                self._known[key] = f"its form would hold only where {guard}. Fix that size, or tie the two"
            except Exception as error:  # PyTorch's decompositions raise whatever they run into.
                self._known[key] = f"it could not be decomposed ({summary(error, 1)})"
        if isinstance(template := self._known[key], str):
            raise Unsupported(template)
        return template

    def _key(self, node: Node, sources: list[Node]) -> Hashable:
        def outline(source: Node) -> Any:
            value = source.meta["val"]
            if not isinstance(value, Tensor):
                return _expression(value)
            layout = (*value.stride(), value.storage_offset()) if _reads_memory(node) else ()
            sizes = map(_expression, (*value.shape, *layout))
            return sources.index(source), self._is_constant(source), value.dtype, *sizes

        shapes = [list(map(_expression, x.shape)) for x in _results(node)]
        return node.target, repr((map_arg((node.args, node.kwargs), outline), shapes, _used(node)))

    def _recorded(self, node: Node, sources: list[Node], items: Mapping[Any, Node]) -> Template:
        op: Any = node.target
        require(_results(node) and not op._schema.is_mutable, "it does not compute a new tensor")
        if _reads_memory(node):  # Its strides count in the model's tensor, and a network has no layout.
            x = sources[0].meta["val"]
            is_plain = x.is_contiguous() and same(x.storage_offset(), 0)
            require(is_plain, "it reads the memory behind a view. Call contiguous() first")
        recorder, shape_env = Recorder(_results(node)[0].device), self._fake_mode.shape_env
        with self._fake_mode, enable_python_dispatcher(), without_new_guards(shape_env):
            given = {x: recorder.input(x.meta["val"], is_constant=self._is_constant(x)) for x in sources}
            recorder.items = {symbol: given[source] for symbol, source in items.items()}
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: given.get(x, _plain(x.meta["val"])))
            # Some decompositions change a list that they are given.
            copies = [list(x) if isinstance(x, list) else x for x in args]
            result = recorder.run(op, copies, dict(kwargs), node.meta["val"])
        if not isinstance(result, Step):
            result = [part if index in _used(node) else None for index, part in enumerate(result)]
        steps = _needed(recorder.steps, result)
        for step in steps:
            require(step.kind != "refused", step.reason)
        return Template(recorder.steps[: len(sources)], steps, result)


def _reads_memory(node: Node) -> bool:
    return "as_strided" in str(node.target)


def _results(node: Node) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(node.meta["val"]) if isinstance(x, Tensor)]


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, NUMBERS) else size


def _plain(value: Any) -> Any:
    """A size that export has fixed is an int."""
    return int(value) if isinstance(value, torch.SymInt) and not value.node.expr.free_symbols else value


def _used(node: Node) -> list[Any]:
    """Which of several results the graph reads."""
    places: set[Any] = (
        set() if isinstance(node.meta["val"], Tensor) else {user.args[1] for user in node.users}
    )
    return sorted(places)


def _needed(steps: list[Step], result: Any) -> list[Step]:
    needed = set(pytree.tree_leaves(result))
    for step in reversed(steps):
        if step in needed:
            needed.update(x for x in pytree.tree_leaves((step.args, step.kwargs)) if isinstance(x, Step))
    return [step for step in steps if step in needed and step.kind != "input"]
