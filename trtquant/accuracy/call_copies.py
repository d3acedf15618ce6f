"""Copies what a call may write to: its tensors, objects such as KV caches, and the state of its module."""

import copy
import copyreg
import functools
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.blocks.routing import Route
from trtquant.compiler import copying, redirecting
from trtquant.core.errors import blaming_input
from trtquant.ops.modules import PackedWeight

_SHARED = (nn.Module, type, FunctionType, MethodType, ModuleType, functools.partial)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
PLAIN = (bool, int, float, str, type(None))


def leaves(
    value: Any, path: str = "", enters: Callable[[Any], bool] = lambda _: True, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """The tensors, modules and plain values inside ``value``, by path. ``enters`` picks among the objects."""
    if isinstance(value, (Tensor, nn.Module, *PLAIN)):
        yield path, value
    elif not isinstance(value, _SHARED) and id(value) not in above:
        for key, item in _items(value, enters):
            yield from leaves(item, (path + key).removeprefix("."), enters, (*above, id(value)))


def _items(value: Any, enters: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f".{key}" if isinstance(key, str) else f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return [(f"[{i}]", item) for i, item in enumerate(value)]
    if not enters(value):
        return []
    names = (*getattr(value, "__dict__", ()), *copyreg._slotnames(type(value)))  # type: ignore[attr-defined]
    return [(f".{name}", getattr(value, name, None)) for name in names]


def copied(
    value: Any,
    convert: Callable[[Tensor, str], Tensor],
    counterpart: Callable[[nn.Module], nn.Module] = lambda module: module,
) -> Any:
    """A deep copy of all but modules. ``convert`` makes each tensor from the old one and its path."""
    memo: dict[int, Any] = {}
    for path, leaf in leaves(value):
        if not isinstance(leaf, PLAIN) and id(leaf) not in memo:
            memo[id(leaf)] = convert(leaf, path) if isinstance(leaf, Tensor) else counterpart(leaf)
    with blaming_input("check cannot copy the arguments of a call", "Give their class a __deepcopy__."):
        return copy.deepcopy(value, memo)


def cloned(x: Tensor, path: str = "") -> Tensor:
    return x.detach().clone()


def state_of(part: nn.Module) -> dict[str, Tensor]:
    """The buffers and tensor attributes that a forward might write to. Those of single bytes are weights."""
    return {
        f"{path}.{name}".removeprefix("."): x
        for path, module in part.named_modules()
        for name, x in (*module._buffers.items(), *vars(module).items())
        if type(x) is Tensor and (x.element_size() > 1 or x.dtype == torch.bool)
        if not isinstance(module, PackedWeight)
    }


def state_copies(part: nn.Module) -> dict[int, Any]:
    """The ``copies`` with which ``copying.copied`` gives a module a state of its own."""
    return {id(x): cloned(x) for x in state_of(part).values()}


def isolated(part: nn.Module) -> nn.Module:
    """A copy that can be called without changing ``part``. It has the very same parameters."""
    copies = state_copies(part) | {id(x): x for x in part.parameters()}
    new: nn.Module = copying.copied(part, copies, {})
    if isinstance(vars(new).get("forward"), Route):  # It would run the original.
        del vars(new)["forward"]
    # A wrapped forward must call the copy. The check's own hooks must keep their objects, so are left out.
    hooks = [(state, {key: state.pop(key) for key in _HOOKS}) for state in map(vars, new.modules())]
    redirecting.redirect(new, copies)
    for state, tables in hooks:
        state.update(tables)
    return new
