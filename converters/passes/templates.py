"""Caches the steps that replace a node.

A model repeats its layers, so each distinct call is rewritten only once.
"""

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

from trtquant.backend.decomposition import call_key
from trtquant.backend.symbols import NewGuard, without_new_guards
from trtquant.converters.passes.recording import Recorder, Step, tensors_in
from trtquant.converters.passes.rules.registry import Unsupported, require
from trtquant.converters.passes.rules.shapes import same
from trtquant.core.errors import summary


@dataclass(frozen=True)
class Template:
    inputs: list[Step]
    steps: list[Step]
    result: Any
    """A step, or for an op with several results a list that has a step for each result that the graph uses.
    """

    @cached_property
    def ends(self) -> set[Step]:
        """The steps of the results. For a result of an emulated dtype, also the steps of its carrier."""
        results = set(filter(None, pytree.tree_leaves(self.result)))
        return results.union(*(step.args for step in results if step.kind == "conversion"))


class Templates:
    def __init__(self, fake_mode: Any, is_constant: Callable[[Node], bool]) -> None:
        self._fake_mode, self._is_constant = fake_mode, is_constant
        self._known: dict[Hashable, Template | str] = {}

    def of(self, node: Node, sources: list[Node], items: Mapping[Any, Node]) -> Template:
        """``sources`` are the tensors that the node uses, including those that ``items`` were read from."""
        constants = tuple(map(self._is_constant, sources))
        shapes = [x.shape for x in tensors_in(node.meta["val"])]
        key = call_key(node), constants, repr(shapes), _used(node)
        if key not in self._known:
            try:
                self._known[key] = self._recorded(node, sources, items)
            except Unsupported as error:
                self._known[key] = str(error)
            except NewGuard as guard:
                self._known[key] = (
                    f"its conversion would be correct only where {guard}. Make that size static, or give "
                    "axes that must be equal the same Dim"
                )
            except Exception as error:  # PyTorch's decompositions can raise any kind of exception.
                self._known[key] = f"it could not be decomposed ({summary(error, 1)})"
        if isinstance(template := self._known[key], str):
            raise Unsupported(template)
        return template

    def _recorded(self, node: Node, sources: list[Node], items: Mapping[Any, Node]) -> Template:
        op: Any = node.target
        results = tensors_in(node.meta["val"])
        require(results and not op._schema.is_mutable, "it does not compute a new tensor")
        # The strides of as_strided refer to PyTorch's memory layout, which a network does not have.
        if "as_strided" in str(op):
            x = sources[0].meta["val"]
            is_plain = x.is_contiguous() and same(x.storage_offset(), 0)
            require(is_plain, "it reads the memory behind a view. Call contiguous() first")
        recorder, shape_env = Recorder(results[0].device), self._fake_mode.shape_env
        with self._fake_mode, enable_python_dispatcher(), without_new_guards(shape_env):
            given = {x: recorder.input(x.meta["val"], is_constant=self._is_constant(x)) for x in sources}
            recorder.items = {symbol: given[source] for symbol, source in items.items()}
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda x: given.get(x, _static_as_int(x.meta["val"]))
            )
            # Some decompositions modify a list argument, so they get copies.
            copies = [list(x) if isinstance(x, list) else x for x in args]
            result = recorder.run(op, copies, dict(kwargs), node.meta["val"])
        if not isinstance(result, Step):
            result = [part if index in _used(node) else None for index, part in enumerate(result)]
        steps = _needed(recorder.steps, result)
        for step in steps:
            require(step.kind != "refused", step.reason)
        return Template(recorder.steps[: len(sources)], steps, result)


def _static_as_int(value: Any) -> Any:
    return int(value) if isinstance(value, torch.SymInt) and not value.node.expr.free_symbols else value


def _used(node: Node) -> frozenset[Any]:
    """For an op with several results, the indices of those that the graph uses."""
    return frozenset(() if isinstance(node.meta["val"], Tensor) else (user.args[1] for user in node.users))


def _needed(steps: list[Step], result: Any) -> list[Step]:
    """The steps that the result depends on, without the inputs."""
    needed = set(pytree.tree_leaves(result))
    for step in reversed(steps):
        if step in needed:
            needed.update(x for x in pytree.tree_leaves((step.args, step.kwargs)) if isinstance(x, Step))
    return [step for step in steps if step in needed and step.kind != "input"]
