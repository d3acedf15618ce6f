"""Helpers with which rules compare sizes that may be dynamic, and build shapes."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Size: TypeAlias = Any
"""An int, or a ``torch.SymInt`` for a dynamic size."""


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for every input. ``==`` would answer only for the example inputs."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def with_size(x: Tensor, axis: int, *sizes: Size) -> list[Size]:
    """The shape of ``x``, with ``sizes`` in place of one axis. ``axis`` must not be negative."""
    return [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]]


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Adds leading axes of length 1."""
    return x.reshape([1] * (rank - x.ndim) + list(x.shape))


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """Flattens the values, and shapes them to broadcast along one axis of a tensor with that rank."""
    return values.reshape(-1, *[1] * (rank - axis % rank - 1))


def places(size: Size, axis: int, rank: int) -> Tensor:
    """The indices 0, 1, 2 and so on along one axis of a tensor whose other axes have length 1."""
    return torch.arange(size).reshape([size if i == axis % rank else 1 for i in range(rank)])


def axes_of(x: Tensor, dims: int | Iterable[int] | None) -> list[int]:
    """The axes that a reduction covers. As in PyTorch, None or an empty list means every axis."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(x.ndim))
    return sorted({dim % x.ndim for dim in dims}) if x.ndim else []


def per_axis(rank: int, *options: Sequence[int]) -> list[list[int]]:
    """Gives each option, such as a stride, one value per spatial axis. PyTorch allows one value for all."""
    return [list(option) * (rank // len(option)) for option in options]
