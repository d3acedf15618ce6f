"""Rules for reading and writing by index tensors and masks. They give TensorRT no negative index."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.torch_trt import IS_RTX
from trtquant.converters.passes.rules.registry import (
    aten,
    check_pairs,
    emit,
    emit_like,
    is_over_limit,
    require,
    rule,
)
from trtquant.converters.passes.rules.scalars import as_tensor, bool_as_int, largest_value, wide
from trtquant.converters.passes.rules.shapes import (
    Size,
    along,
    places,
    same,
    same_shape,
    with_rank,
    with_size,
)

Indices = Sequence[Tensor | None]


def _take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return emit(aten.index.Tensor, x, [*[None] * axis, index], shape=with_size(x, axis, *index.shape))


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
    how = ("sum", "mean", "amax")[mode]
    return _combined(torch.zeros(out[0].shape), 0, bags, rows, how, with_self=False), None, None, None


@rule(aten.cudnn_grid_sampler)
def _grid_sample(out: Tensor, x: Tensor, grid: Tensor) -> Tensor:
    """On a GPU, export records this op for bilinear sampling with zero padding and aligned corners."""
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
    """Returns the indexed axes, and a single index into those axes flattened together."""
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
        rows = _combined(rows, 0, along(index, 0, rows.ndim), values, "sum")
    else:
        rows = emit_like(rows, aten.index_put.default, rows, [index], values)
    return rows.reshape(moved.shape).movedim(front, axes)


def _expanded(values: Tensor, shape: Sequence[Size]) -> Tensor:
    """Broadcasts the right side of an assignment, which may also have extra leading axes of length 1.

    Export does not record that the other sizes equal the target's, so an explicit reshape makes them equal.
    """
    given = ([1] * len(shape) + list(values.shape))[values.ndim :]
    sizes = [1 if same(size, 1) else wanted for size, wanted in zip(given, shape, strict=True)]
    if not same_shape(values.shape, sizes):
        values = emit(aten.reshape.default, values, sizes, shape=sizes)
    return values.expand(shape)


def _put_by_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Each position finds its value by a running count of the mask, so no size depends on the data."""
    flat = x.flatten(axis, axis + mask.ndim - 1)
    values = values.reshape(([1] * flat.ndim + list(values.shape))[-flat.ndim :])
    if not same(values.shape[axis], 1):
        # An extra row gives the gather something to read when the mask is all false and there are no values.
        padded = torch.constant_pad_nd(values, [0, 0] * (flat.ndim - axis - 1) + [0, 1])
        order = (mask.flatten().cumsum(0) - 1).clamp(min=0)
        count = as_tensor(values.shape[axis], torch.int64).clamp(min=1)
        values = padded.index_select(axis, order % count)
    mask = along(mask, axis, flat.ndim)
    return torch.where(mask, flat + values if accumulate else values, flat).reshape(x.shape)


@rule(aten.masked_scatter)
def _masked_scatter(out: Tensor, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (part.expand(out.shape).flatten() for part in (x, mask))
    return _put_by_mask(x, 0, mask, source.flatten(), accumulate=False).reshape(out.shape)


@rule(aten.index_fill)
def _index_fill(out: Tensor, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    x = torch.atleast_1d(x)
    filled = torch.zeros(x.shape[dim], dtype=torch.int32).index_put(
        [index.reshape(-1)], as_tensor(1, torch.int32)
    )
    return torch.where(along(filled, dim, x.ndim) == 1, as_tensor(value, x.dtype), x).reshape(out.shape)


@rule(aten.put)
def _put(out: Tensor, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(out.shape)


def _corner(x: Tensor, shape: Sequence[Size], but: int | None = None) -> Tensor:
    """Crops ``x`` to ``shape`` from the start of each axis, except the axis ``but``."""
    for axis, size in enumerate(shape):
        x = x if axis == but or same(size, x.shape[axis]) else x.narrow(axis, 0, size)
    return x


@rule(aten.gather)
def _gather(out: Tensor, x: Tensor, dim: int, index: Tensor, *_: Any) -> Tensor:
    x, index = torch.atleast_1d(x, index)
    axis = dim % x.ndim
    picked = emit(aten.gather.default, _corner(x, index.shape, axis), axis, index, shape=index.shape)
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
        how = {"add": "sum", "multiply": "prod"}.get(how, how)
        part = _combined(part, axis, index, source, how, with_self)
    for other in range(x.ndim):  # The values beyond the extent of the index tensor are unchanged.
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
    return _combined(x, dim % x.ndim, along(index, dim, x.ndim), source, how, with_self).reshape(out.shape)


def _combined(
    x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, with_self: bool = True
) -> Tensor:
    """A scatter that reduces, which TensorRT lacks: its scatter layer can only overwrite.

    Every target position is compared with every index, and reduces the source values whose index matches.
    """
    check_pairs(x.shape[axis], *source.shape)
    x, source = (wide(bool_as_int(part)) for part in (x, source))
    hits = with_rank(index, x.ndim).unsqueeze(axis) == places(x.shape[axis], axis, x.ndim + 1)
    top = largest_value(x)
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
    """Counts the bounds that lie below each value, so the order of the bounds does not matter."""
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
    require(total is not None, "its size depends on the data. Pass output_size to repeat_interleave")
    return torch.searchsorted(counts.cumsum(0), torch.arange(out.shape[0]), right=True)


@rule(aten.isin.Tensor_Tensor)
def _isin(out: Tensor, x: Tensor, members: Tensor, unique: bool, invert: bool) -> Tensor:
    check_pairs(*x.shape, *members.shape)
    found = (x.unsqueeze(-1) == members.flatten()).any(-1)
    return ~found if invert else found
