"""Reading and writing by index tensors and masks. TensorRT's layers are given no negative index."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.torch_trt import IS_RTX
from trtquant.converters.passes.rules.registry import (
    Size,
    aten,
    check_pairs,
    emit,
    emit_like,
    is_over_limit,
    places,
    require,
    rule,
    same,
    same_shape,
    wide,
)
from trtquant.converters.passes.rules.scalars import as_tensor

Indices = Sequence[Tensor | None]


def _take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    shape = [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]]
    return emit(aten.index.Tensor, x, [*[None] * axis, index], shape=shape, dtype=x.dtype)


@rule(aten.index_select)
def _index_select(out: Tensor, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _take(x, dim % x.ndim, index.reshape(-1)) if x.ndim else x


@rule(aten.embedding)
def _embedding(out: Tensor, table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return _take(table, 0, index)


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_bag(
    out: Any,
    table: Tensor,
    index: Tensor,
    starts: Tensor,
    by_count: bool,
    mode: int,
    sparse: bool,
    factors: Any,
    has_end: bool,
    padding: int,
) -> Any:
    bags = torch.searchsorted(starts, torch.arange(index.shape[0]), right=True) - 1
    rows = wide(_take(table, 0, index))
    rows = rows if factors is None else rows * factors[:, None]
    bags = bags.masked_fill(index == padding, -1)[:, None]
    return (
        _combined(torch.zeros(out[0].shape), 0, bags, rows, ("sum", "mean", "amax")[mode], with_self=False),
        None,
        None,
        None,
    )


@rule(aten.cudnn_grid_sampler)
def _grid_sample(out: Tensor, x: Tensor, grid: Tensor) -> Tensor:
    """What a GPU exports for bilinear sampling with zeros outside and aligned corners."""
    return torch.grid_sampler_2d(x, grid, 0, 0, True)


@rule(aten.nonzero)
def _nonzero(out: Tensor, x: Tensor) -> Tensor:
    require(x.ndim, "TensorRT needs a tensor with at least one axis")
    return _true_places(x.bool(), out.shape[0])


def _true_places(mask: Tensor, count: Size) -> Tensor:
    require(not IS_RTX, "its size depends on the data, which TensorRT-RTX cannot build. Use torch.where")
    return emit(aten.nonzero.default, mask, shape=[count, mask.ndim], dtype=torch.int64)


@rule(aten.masked_select)
def _masked_select(out: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return _take(x.flatten(), 0, _true_places(mask.flatten(), out.shape[0]).squeeze(1))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _joined(x: Tensor, indices: Indices) -> tuple[list[int], Tensor]:
    """The indexed axes, and one index into them as if they were flattened."""
    axes, joined = [], None
    for axis, index in enumerate(indices):
        if index is not None:
            index = index.long()
            index = torch.where(index < 0, index + x.shape[axis], index)
            joined = index if joined is None else joined * x.shape[axis] + index
            axes.append(axis)
    assert joined is not None
    return axes, joined


def _are_adjacent(axes: list[int]) -> bool:
    return axes[-1] - axes[0] == len(axes) - 1


def _only_mask(indices: Indices) -> tuple[int, Tensor]:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    require(len(given) == 1, "a mask cannot be mixed with other index tensors")
    return given[0]


@rule(aten.index.Tensor, aten._unsafe_index)
def _index(out: Tensor, x: Tensor, indices: Indices) -> Tensor:
    if any(map(_is_mask, indices)):
        axis, mask = _only_mask(indices)
        index = _true_places(mask.flatten(), out.shape[axis]).squeeze(1)
        return _take(x.flatten(axis, axis + mask.ndim - 1), axis, index)
    axes, index = _joined(x, indices)
    if _are_adjacent(axes):
        return _take(x.flatten(axes[0], axes[-1]), axes[0], index)
    return _take(x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1), 0, index)


@rule(aten.index_put, aten._unsafe_index_put)
def _index_put(out: Tensor, x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Tensor:
    if any(index is not None and same(index.numel(), 0) for index in indices):
        return x
    if any(map(_is_mask, indices)):
        return _put_by_mask(x, *_only_mask(indices), values.to(x.dtype), accumulate)
    axes, index = _joined(x, indices)
    front = list(range(len(axes)))
    moved = x.movedim(axes, front)
    rows = moved.flatten(0, len(axes) - 1)
    rest, at = rows.shape[1:], axes[0] if _are_adjacent(axes) else 0
    values = _expanded(values.to(x.dtype), [*rest[:at], *index.shape, *rest[at:]])
    values = values.movedim(list(range(at, at + index.ndim)), list(range(index.ndim)))
    index, values = index.reshape(-1), values.reshape(index.numel(), *rest)
    if accumulate and x.is_floating_point() and is_over_limit(rows.shape[0], *values.shape):
        check_pairs(rows.shape[0], index.shape[0])
        hits = (places(rows.shape[0], 0, 2) == index).float()
        rows = rows + (hits @ values.reshape(index.shape[0], -1).float()).reshape(rows.shape)
    elif accumulate:
        rows = _combined(rows, 0, index.reshape(-1, *[1] * len(rest)), values, "sum")
    else:
        rows = emit_like(rows, aten.index_put.default, rows, [index], values)
    return rows.reshape(moved.shape).movedim(front, axes)


def _expanded(values: Tensor, shape: Sequence[Size]) -> Tensor:
    """An assignment also drops leading axes of length 1. Export does not note that the other sizes agree."""
    given = ([1] * len(shape) + list(values.shape))[values.ndim :]
    sizes = [1 if same(size, 1) else wanted for size, wanted in zip(given, shape, strict=True)]
    if not same_shape(values.shape, sizes):
        values = emit(aten.reshape.default, values, sizes, shape=sizes, dtype=values.dtype)
    return values.expand(shape)


def _put_by_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Each place finds its value by counting the mask, so that no size depends on the data."""
    flat = x.flatten(axis, axis + mask.ndim - 1)
    values = values.reshape(([1] * flat.ndim + list(values.shape))[-flat.ndim :])
    if not same(values.shape[axis], 1):
        # One more row, so that there is one to read where the mask is all false.
        padded = torch.constant_pad_nd(values, [0, 0] * (flat.ndim - axis - 1) + [0, 1])
        order = (mask.flatten().cumsum(0) - 1).clamp(min=0) % as_tensor(
            values.shape[axis], torch.int64
        ).clamp(min=1)
        values = padded.index_select(axis, order)
    mask = mask.reshape(-1, *[1] * (flat.ndim - axis - 1))
    return torch.where(mask, flat + values if accumulate else values, flat).reshape(x.shape)


@rule(aten.masked_scatter)
def _masked_scatter(out: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (part.expand(out.shape).flatten() for part in (x, mask))
    return _put_by_mask(x, 0, mask, source.flatten(), accumulate=False).reshape(out.shape)


@rule(aten.index_fill)
def _index_fill(out: Tensor, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    x = torch.atleast_1d(x)
    size = x.shape[dim]
    is_filled = torch.zeros(size, dtype=torch.int32).index_put([index.reshape(-1)], as_tensor(1, torch.int32))
    mask = is_filled.reshape(size, *[1] * (x.ndim - dim % x.ndim - 1)) == 1
    return torch.where(mask, as_tensor(value, x.dtype), x).reshape(out.shape)


@rule(aten.put)
def _put(out: Tensor, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(out.shape)


def _corner(x: Tensor, shape: Sequence[Size], but: int | None = None) -> Tensor:
    for axis, size in enumerate(shape):
        x = x if axis == but or same(size, x.shape[axis]) else x.narrow(axis, 0, size)
    return x


@rule(aten.gather)
def _gather(out: Tensor, x: Tensor, dim: int, index: Tensor, *_: Any) -> Tensor:
    x, index = torch.atleast_1d(x, index)
    axis = dim % x.ndim
    picked = emit(
        aten.gather.default, _corner(x, index.shape, axis), axis, index, shape=index.shape, dtype=x.dtype
    )
    return picked.reshape(out.shape)


@rule(aten.scatter, aten.scatter_reduce)
def _scatter(
    out: Tensor,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    how: str | None = None,
    with_self: bool = True,
) -> Tensor:
    if same(index.numel(), 0):
        return x
    x, index = torch.atleast_1d(x, index)
    axis = dim % x.ndim
    if isinstance(source, Tensor):
        source = _corner(torch.atleast_1d(source), index.shape)
    else:
        source = as_tensor(source, x.dtype).expand(index.shape)
    part = _corner(x, index.shape, axis)
    if how is None:
        part = emit_like(part, aten.scatter.src, part, axis, index, source)
    else:
        part = _combined(
            part, axis, index, source, {"add": "sum", "multiply": "prod"}.get(how, how), with_self
        )
    for other in range(x.ndim):  # What lies beyond the index tensor stays.
        if not same(part.shape[other], x.shape[other]):
            whole = _corner(x, [*x.shape[: other + 1], *part.shape[other + 1 :]])
            part = whole.slice_scatter(part, other, 0, part.shape[other])
    return part.reshape(out.shape)


@rule(aten.scatter_add)
def _scatter_add(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter(out, x, dim, index, source, "sum")


@rule(aten.index_reduce)
def _index_reduce(
    out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, with_self: bool
) -> Tensor:
    x, source = torch.atleast_1d(x, source)
    axis = dim % x.ndim
    index = index.reshape(-1, *[1] * (x.ndim - axis - 1))
    return _combined(x, axis, index, source, how, with_self).reshape(out.shape)


def _combined(
    x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, with_self: bool = True
) -> Tensor:
    """TensorRT's scatter only overwrites. So each place reduces all of the values that are meant for it."""
    check_pairs(x.shape[axis], *source.shape)
    x, source = (part.int() if part.dtype == torch.bool else wide(part) for part in (x, source))
    index = index.reshape([1] * (x.ndim - index.ndim) + list(index.shape))
    hits = index.unsqueeze(axis) == places(x.shape[axis], axis, x.ndim + 1)
    top = math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max
    neutral = as_tensor({"sum": 0, "mean": 0, "prod": 1, "amax": -top, "amin": top}[how], x.dtype)
    reduce = getattr(torch, "sum" if how == "mean" else how)
    join = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}.get(how, torch.add)
    result: Tensor = reduce(torch.where(hits, source.unsqueeze(axis), neutral), axis + 1)
    result, count = join(x, result) if with_self else result, hits.sum(axis + 1) + int(with_self)
    if how == "mean":
        result = result.div(count.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return (result if with_self else torch.where(count == 0, x, result)).to(x.dtype)


@rule(aten.searchsorted)
def _searchsorted(
    out: Tensor, bounds: Tensor, x: Any, int32: bool, right: bool, side: str | None = None, order: Any = None
) -> Tensor:
    """Counts the bounds below each value, so their order does not matter."""
    x = x if isinstance(x, Tensor) else as_tensor(x, torch.result_type(bounds, x))
    check_pairs(bounds.shape[-1], *x.shape)
    bounds, x = bounds if bounds.ndim == 1 else bounds.unsqueeze(-2), x.unsqueeze(-1)
    is_above: Tensor = bounds > x if right or side == "right" else bounds >= x
    return (~is_above).sum(-1).reshape(out.shape)


@rule(aten.bucketize)
def _bucketize(out: Tensor, x: Any, bounds: Tensor, int32: bool, right: bool) -> Tensor:
    return _searchsorted(out, bounds, x, int32, right)


@rule(aten.repeat_interleave.Tensor)
def _repeat_interleave(out: Tensor, counts: Tensor, total: Size | None) -> Tensor:
    require(total is not None, "its size depends on the data. Give it output_size")
    return torch.searchsorted(counts.cumsum(0), torch.arange(out.shape[0]), right=True)


@rule(aten.isin.Tensor_Tensor)
def _isin(out: Tensor, x: Tensor, members: Tensor, unique: bool, invert: bool) -> Tensor:
    check_pairs(*x.shape, *members.shape)
    found = (x.unsqueeze(-1) == members.flatten()).any(-1)
    return ~found if invert else found
