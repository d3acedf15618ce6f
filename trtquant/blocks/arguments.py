"""Adjusts a block's arguments before Dynamo sees them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def device_of(args: Any, kwargs: Any) -> torch.device:
    """The device of the first argument that is not a scalar. Most blocks take that tensor first."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    if isinstance(first, Tensor) and first.ndim:
        return first.device
    leaves = pytree.tree_leaves((args, kwargs))
    return next((x.device for x in leaves if isinstance(x, Tensor) and x.ndim), torch.device("cpu"))


def in_standard_layout(args: Any, kwargs: Any) -> tuple[Arguments, bool]:
    """Makes each view a tensor with the usual strides, and says whether that took a copy.

    Dynamo would trace a block again for each layout, and an engine needs contiguous inputs anyway.
    """
    made: dict[int, Tensor] = {}
    has_copies = False

    def standard(x: Tensor) -> Tensor:
        nonlocal has_copies
        is_dense, strides = x.is_contiguous() and not x.storage_offset(), x.stride()
        if is_dense and x._base is None and (not strides or strides[0] * x.shape[0] == x.numel()):
            return x
        if id(x) not in made:
            has_copies |= not is_dense
            made[id(x)] = (
                x.view(-1).view(x.shape).detach()
                if is_dense
                else x.clone(memory_format=torch.contiguous_format)
            )
        return made[id(x)]

    return _mapped(standard, args, kwargs), has_copies


def has_flags(args: Any, kwargs: Any) -> bool:
    return any(type(x) is Tensor and _is_flag(x) for x in (*args, *kwargs.values()))


def with_known_flags(args: Any, kwargs: Any) -> Arguments:
    """For a block that branches on a tensor of one bool. Reading the tensor waits for the GPU."""
    return _mapped(lambda x: _Flag(bool(x)) if _is_flag(x) else x, args, kwargs)


def _mapped(function: Callable[[Tensor], Any], args: Any, kwargs: Any) -> Arguments:
    """Leaves lists, dicts and other objects as they are, since the block may write to them."""

    def mapped(value: Any) -> Any:
        kind = type(value)
        return function(value) if kind is Tensor else tuple(map(mapped, value)) if kind is tuple else value

    return tuple(map(mapped, args)), {name: mapped(value) for name, value in kwargs.items()}


def _is_flag(x: Tensor) -> bool:
    return x.dtype == torch.bool and not x.ndim


class _Flag:
    """A truth value that Dynamo can branch on. Any other use fails, since a bool acts unlike a tensor."""

    __eq__ = __ne__ = __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: bool) -> None:
        self._value = value

    def __bool__(self) -> bool:
        return self._value

    def item(self) -> bool:
        return self._value
