"""Rules for reductions, cumulative ops and sorting. As in PyTorch, 16-bit floats are summed in float32."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.ranges import size_range
from trtquant.converters.passes.rules.registry import (
    RULES,
    aten,
    check_pairs,
    emit,
    emit_like,
    prims,
    require,
    rule,
)
from trtquant.converters.passes.rules.scalars import as_tensor, bool_as_int, largest_value, wide
from trtquant.converters.passes.rules.shapes import Size, axes_of, places, with_size

_TOP_K_LIMIT = 3840
"""The largest k that TensorRT's top-k layer accepts."""


def _reduced(op: Any, out: Tensor, x: Tensor, dims: Any = None, *_: Any) -> Tensor:
    x = bool_as_int(x.to(out.dtype))
    x = x if op in (aten.amax.default, aten.amin.default) else wide(x)
    axes = axes_of(x, None if isinstance(dims, torch.dtype) else dims)
    if op is aten.prod.dim_int:
        for axis in axes:
            x = emit(op, x, axis, True, shape=with_size(x, axis, 1))
        return x.reshape(out.shape)
    return emit(op, x, axes, out.ndim == x.ndim, shape=out.shape) if axes else x


RULES[aten.sum] = RULES[prims.sum] = functools.partial(_reduced, aten.sum.dim_IntList)
RULES[aten.mean] = functools.partial(_reduced, aten.mean.dim)
RULES[aten.prod] = RULES[prims.prod] = functools.partial(_reduced, aten.prod.dim_int)
RULES[aten.amax] = RULES[aten.max.default] = functools.partial(_reduced, aten.amax.default)
RULES[aten.amin] = RULES[aten.min.default] = functools.partial(_reduced, aten.amin.default)


def _logical(op: Any, out: Tensor, x: Tensor, dims: Any = None, *_: Any) -> Tensor:
    return x.bool() if dims in ([], ()) else _reduced(op, out, x.bool(), dims)


RULES[aten.any] = functools.partial(_logical, aten.amax.default)
RULES[aten.all] = functools.partial(_logical, aten.amin.default)


@rule(prims.var)
def _variance(out: Tensor, x: Tensor, dims: Any, correction: float | None, *_: Any) -> Tensor:
    axes = axes_of(x, dims)
    centred = wide(x) - wide(x).mean(axes, keepdim=True)
    count = as_tensor(math.prod(x.shape[axis] for axis in axes), torch.float32)
    return (centred * centred).sum(axes) / (count - (1 if correction is None else correction)).clamp(min=0)


@rule(aten._softmax)
def _softmax(out: Tensor, x: Tensor, dim: int, *_: Any) -> Tensor:
    axis_from_end = dim % max(x.ndim, 1) - max(x.ndim, 1)
    x = torch.atleast_2d(x.to(out.dtype))  # TensorRT's layer needs at least two axes.
    return emit_like(x, aten._softmax.default, x, axis_from_end + x.ndim, False).reshape(out.shape)


@rule(aten.cumsum)
def _cumsum(out: Tensor, x: Tensor, dim: int, *_: Any) -> Tensor:
    x = wide(x.to(out.dtype))
    return emit_like(x, aten.cumsum.default, x, dim % x.ndim) if x.ndim else x


def _prefixes(x: Tensor, dim: int, neutral: Any) -> Tensor:
    """Adds a last axis that holds each position's prefix along ``dim``, padded with ``neutral``."""
    x = torch.atleast_1d(x)
    size = x.shape[dim]
    check_pairs(size, *x.shape)
    values = x.unsqueeze(-1).transpose(dim % x.ndim, -1)
    is_later = torch.arange(size) > places(size, dim % x.ndim, x.ndim + 1)
    return values.masked_fill(is_later, neutral)


@rule(aten.cumprod)
def _cumprod(out: Tensor, x: Tensor, dim: int, *_: Any) -> Tensor:
    return _prefixes(x.to(out.dtype), dim, 1).prod(-1).reshape(out.shape)


@rule(aten.logcumsumexp)
def _logcumsumexp(out: Tensor, x: Tensor, dim: int) -> Tensor:
    return _prefixes(x, dim, -math.inf).logsumexp(-1).reshape(out.shape)


def _running_extreme(sign: int, out: tuple[Tensor, Tensor], x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """``cummax`` for a sign of 1 and ``cummin`` for -1. In a tie, PyTorch returns the last index."""
    x = bool_as_int(x)
    table = _prefixes(x, dim, -sign * largest_value(x))
    values = table.amax(-1, keepdim=True) if sign > 0 else table.amin(-1, keepdim=True)
    order = _prefixes(places(table.shape[-1], dim, table.ndim - 1), dim, -1)
    return values.reshape(x.shape), torch.where(table == values, order, -1).amax(-1).reshape(x.shape)


RULES[aten.cummax] = functools.partial(_running_extreme, 1)
RULES[aten.cummin] = functools.partial(_running_extreme, -1)


def _best(x: Tensor, count: Size, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    require(
        0 < size_range(count)[2] <= _TOP_K_LIMIT,
        f"TensorRT's top-k layer returns at most {_TOP_K_LIMIT} sorted values of an axis",
    )
    x = torch.atleast_1d(bool_as_int(x))
    axis = dim % x.ndim
    if x.ndim == 1:  # TensorRT's layer needs at least two axes.
        values, indices = _best(x.unsqueeze(0), count, 1, largest)
        return values.squeeze(0), indices.squeeze(0)
    shape = with_size(x, axis, count)
    both = emit(aten.topk.default, x, count, axis, largest, shape=shape, dtype=(x.dtype, torch.int64))
    return both[0], both[1]


def _shaped(out: Any, results: Any) -> list[Tensor]:
    return [result.reshape(like.shape) for result, like in zip(results, out, strict=True)]


@rule(aten.topk)
def _topk(out: Any, x: Tensor, count: Size, dim: int, largest: bool, *_: Any) -> list[Tensor]:
    return _shaped(out, _best(x, count, dim, largest))


@rule(aten.sort.default)
def _sort(out: Any, x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return _shaped(out, _best(x, x.shape[dim] if x.ndim else 1, dim, descending))


def _extreme(largest: bool, out: Any, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    values = x.amax(dim) if largest else x.amin(dim)
    return _shaped(out, (values, _best(x, 1, dim, largest)[1]))


def _place_of_extreme(largest: bool, out: Tensor, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    return _best(x.flatten() if dim is None else x, 1, dim or 0, largest)[1].reshape(out.shape)


RULES[aten.sort.stable] = lambda out, x, stable, dim, descending: _sort(out, x, dim, descending)
RULES[aten.max.dim] = functools.partial(_extreme, True)
RULES[aten.min.dim] = functools.partial(_extreme, False)
RULES[aten.argmax] = functools.partial(_place_of_extreme, True)
RULES[aten.argmin] = functools.partial(_place_of_extreme, False)


@rule(aten.kthvalue)
def _kthvalue(out: Any, x: Tensor, k: Size, dim: int, *_: Any) -> list[Tensor]:
    return _shaped(out, (part.select(dim, k - 1) for part in _best(x, k, dim, largest=False)))


@rule(aten.median.dim)
def _median_along(out: Any, x: Tensor, dim: int, *_: Any) -> list[Tensor]:
    return _kthvalue(out, x, (torch.atleast_1d(x).shape[dim] + 1) // 2, dim)


@rule(aten.median.default)
def _median(out: Tensor, x: Tensor) -> Tensor:
    return _median_along((out, out), x.flatten(), 0)[0]
