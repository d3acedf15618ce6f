"""Rules for the ops that create, reshape, slice or pad tensors, and that take no index tensor."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtquant.converters.passes.rules.registry import RULES, aten, emit, emit_like, prims, require, rule
from trtquant.converters.passes.rules.scalars import as_tensor, python_type
from trtquant.converters.passes.rules.shapes import (
    Size,
    along,
    is_static,
    places,
    same,
    same_shape,
    with_rank,
    with_size,
)


@rule(aten.alias, aten.detach, aten.clone, aten.contiguous, aten.lift_fresh_copy, prims.view_of, prims.clone)
def _unchanged(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x


@rule(
    *(aten.view.default, aten.reshape, aten._unsafe_view, aten._reshape_copy, aten._reshape_alias),
    *(aten.view_copy.default, aten.squeeze, aten.unsqueeze, aten.flatten.using_ints, aten.unflatten.int),
    *(prims.squeeze, prims.split_dim, prims.collapse_view, prims.collapse, prims.reshape),
)
def _reshape(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    if same_shape(x.shape, out.shape):
        return x
    return emit_like(out, aten.reshape.default, x, list(out.shape))


@rule(aten.permute)
def _permute(out: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [dim % x.ndim for dim in dims]
    return x if order == sorted(order) else emit_like(out, aten.permute.default, x, order)


@rule(aten.expand)
def _expand(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    if same_shape(x.shape, out.shape):
        return x
    ranked = with_rank(x, out.ndim)
    sizes = [
        new if same(old, 1) and not same(new, 1) else -1
        for old, new in zip(ranked.shape, out.shape, strict=True)
    ]
    if all(same(size, -1) for size in sizes):
        return ranked
    return emit_like(out, aten.expand.default, ranked, sizes)


@rule(prims.broadcast_in_dim)
def _broadcast(out: Tensor, x: Tensor, shape: Sequence[Size], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(out.ndim)]).expand(shape)


@rule(aten.copy)
def _copy(out: Tensor, x: Tensor, source: Tensor, *_: Any) -> Tensor:
    return source.to(out.dtype).reshape(source.shape[max(source.ndim - out.ndim, 0) :]).expand(out.shape)


@rule(aten.repeat)
def _repeat(out: Tensor, x: Tensor, counts: Sequence[Size]) -> Tensor:
    """Repeats one axis at a time, which keeps the rank within TensorRT's limit."""
    x = with_rank(x, out.ndim)
    for axis, count in enumerate(counts):
        size = x.shape[axis]
        if same(size, 1):
            x = x.expand(with_size(x, axis, count))
        elif not same(count, 1):
            repeated = x.unsqueeze(axis).expand(with_size(x, axis, count, size))
            x = repeated.reshape(with_size(x, axis, count * size))
    return x


def _position(index: Size | None, size: Size) -> Size:
    """The position at which a slice starts, with a negative or too large index treated as in Python."""
    index = 0 if index is None else index
    if not statically_known_true(index >= 0):
        index = torch.sym_max(index + size, 0) if index < 0 else index
    return index if statically_known_true(index <= size) else torch.sym_min(index, size)


def _window(x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    """A slice along one axis. The caller must make sure that it lies inside ``x``."""
    if same(count, x.shape[axis]):
        return x
    shape = with_size(x, axis, count)
    if step == 1:
        return emit(aten.narrow_copy.default, x, axis, start, count, shape=shape)
    return emit(aten.slice.Tensor, x, axis, start, start + count * step, step, shape=shape)


@rule(aten.slice.Tensor)
def _slice(out: Tensor, x: Tensor, dim: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    axis = dim % x.ndim
    return _window(x, axis, _position(start, x.shape[axis]), out.shape[axis], step)


@rule(aten.select.int)
def _select(out: Tensor, x: Tensor, dim: int, index: Size) -> Tensor:
    axis = dim % x.ndim
    start = index if statically_known_true(index >= 0) else index % x.shape[axis]
    return _window(x, axis, start, 1).reshape(out.shape)


@rule(aten.split_with_sizes, aten.split.Tensor, aten.unsafe_split, aten.unsafe_split_with_sizes)
def _split(out: Sequence[Tensor], x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    axis = dim % x.ndim
    counts = [part.shape[axis] for part in out]
    starts = itertools.accumulate(counts, initial=0)
    return [_window(x, axis, start, count) for start, count in zip(starts, counts, strict=False)]


@rule(aten.cat)
def _cat(out: Tensor, parts: Sequence[Tensor], dim: int) -> Tensor:
    parts = [part.to(out.dtype) for part in parts if not same(part.numel(), 0)]
    return parts[0] if len(parts) == 1 else emit_like(out, aten.cat.default, parts, dim % out.ndim)


@rule(aten.slice_scatter)
def _slice_scatter(
    out: Tensor, x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: int
) -> Tensor:
    axis = dim % x.ndim
    size, count, source = x.shape[axis], source.shape[axis], source.to(x.dtype)
    if same(count, 0) or same(count, size):
        return source if same(count, size) else x
    first = _position(start, size)
    if step == 1 and is_static(size, first, count):
        end = first + count
        return torch.cat([x.narrow(axis, 0, first), source, x.narrow(axis, end, size - end)], axis)
    offsets = torch.arange(size) - first
    is_written = (offsets >= 0) & (offsets < count * step) & (offsets % step == 0)
    # An extra row gives the gather something to read when the source is empty at run time.
    source = source if is_static(count) else torch.cat([source, _window(x, axis, 0, 1)], axis)
    picked = source.index_select(axis, torch.where(is_written, offsets // step, 0))
    return torch.where(along(is_written, axis, x.ndim), picked, x)


@rule(aten.select_scatter)
def _select_scatter(out: Tensor, x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    size = x.shape[dim]
    is_selected = places(size, dim, x.ndim) == as_tensor(index, torch.int64) % size
    return torch.where(is_selected, source.unsqueeze(dim).to(x.dtype), x)


@rule(aten.flip, prims.rev)
def _flip(out: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        x = x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


@rule(aten.unfold)
def _unfold(out: Tensor, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.reshape(out.shape)
    axis = dim % x.ndim
    index = torch.arange(out.shape[axis])[:, None] * step + torch.arange(size)
    windows: Tensor = aten.index(x, [None] * axis + [index])
    return windows.movedim(axis + 1, -1)


@rule(aten.as_strided)
def _as_strided(out: Tensor, x: Tensor, sizes: Any, strides: Any, offset: Size | None) -> Tensor:
    return x.flatten()[_strided_index(sizes, strides, offset)]


@rule(aten.as_strided_scatter)
def _as_strided_scatter(
    out: Tensor, x: Tensor, source: Tensor, sizes: Any, strides: Any, offset: Any
) -> Tensor:
    return x.flatten().index_put([_strided_index(sizes, strides, offset)], source).reshape(out.shape)


@rule(aten.diagonal_scatter)
def _diagonal_scatter(out: Tensor, x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    if same(source.shape[-1], 0):
        return x
    rows, columns = places(x.shape[first], first, x.ndim), places(x.shape[second], second, x.ndim)
    # The source has the diagonal as its last axis.
    index = (rows if offset >= 0 else columns).flatten().clamp(max=source.shape[-1] - 1)
    axes = (first, second) if offset >= 0 else (second, first)
    values = source.index_select(-1, index).unsqueeze(-1).movedim((-2, -1), axes)
    return torch.where(columns - rows == offset, values.to(x.dtype), x)


@rule(aten.diagonal)
def _diagonal(out: Tensor, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    index = torch.arange(out.shape[-1])
    return x.movedim((first, second), (-2, -1))[..., index + max(-offset, 0), index + max(offset, 0)]


def _strided_index(sizes: Sequence[Size], strides: Sequence[Size], offset: Size | None) -> Tensor:
    index = as_tensor(0 if offset is None else offset, torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        index = index.unsqueeze(-1) + torch.arange(size) * stride
    return index


@rule(aten.constant_pad_nd)
def _pad(out: Tensor, x: Tensor, amounts: Sequence[Size], value: Any) -> Tensor:
    if all(same(amount, 0) for amount in amounts):
        return x
    if same(x.numel(), 0):
        return _filled(out, value)
    if x.dtype == torch.bool:
        return torch.constant_pad_nd(x.int(), amounts, int(bool(value)))
    if is_static(*amounts):  # Torch-TensorRT can fold this op into a convolution that follows it.
        return emit_like(out, aten.constant_pad_nd.default, x, list(amounts), value)
    return emit_like(out, aten.pad.default, x, list(amounts), "constant", value)


def _pad_from_inside(mode: str, out: Tensor, x: Tensor, amounts: Sequence[Size]) -> Any:
    if x.is_floating_point() and all(statically_known_true(amount >= 0) for amount in amounts):
        return emit_like(out, aten.pad.default, x, list(amounts), mode, None)
    return NotImplemented


for _rank in (1, 2, 3):
    RULES[getattr(aten, f"reflection_pad{_rank}d")] = lambda *args: _pad_from_inside("reflect", *args)
    RULES[getattr(aten, f"replication_pad{_rank}d")] = lambda *args: _pad_from_inside("replicate", *args)


def _filled(out: Tensor, value: Any) -> Tensor:
    return as_tensor(value, out.dtype).expand(out.shape)


_FACTORIES: dict[Any, Any] = {
    **dict.fromkeys(
        (aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero), lambda out, *_: _filled(out, 0)
    ),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda out, *_: _filled(out, 1)),
    **dict.fromkeys((aten.full, aten.full_like, aten.fill), lambda out, like, value, *_: _filled(out, value)),
    aten.new_full: lambda out, x, sizes, value, *_: _filled(out, value),
    aten.scalar_tensor: lambda out, value, *_: _filled(out, value),
    aten.arange.default: lambda out, end, *_: _range(out, 0, 1),
    aten.arange.start: lambda out, start, *_: _range(out, start, 1),
    aten.arange.start_step: lambda out, start, end, step, *_: _range(out, start, step),
    prims.iota: lambda out, length, start, step, *_: _range(out, start, step),
}
RULES.update(_FACTORIES)


def _range(out: Tensor, start: Any, step: Any) -> Tensor:
    (count,) = out.shape
    is_whole = all(python_type(number) is int for number in (start, step))
    if is_static(count):
        index = torch.arange(count)
    else:
        index = emit(aten.arange.default, count, shape=[count], dtype=torch.int64)
    index = index if is_whole else index.float()
    index = index if same(step, 1) else index * step
    return index if same(start, 0) else index + start


@rule(aten.linspace, aten.logspace)
def _linspace(out: Tensor, *_: Any) -> Any:
    require(
        out.is_floating_point(),
        "PyTorch computes an integer result in float64, which TensorRT lacks. Use a float dtype",
    )
    return NotImplemented


@rule(aten.tril)
def _lower_triangle(out: Tensor, x: Tensor, diagonal: Size) -> Tensor:
    return x.masked_fill(torch.arange(x.shape[-1]) > places(x.shape[-2], 0, 2) + diagonal, 0)


@rule(aten.triu)
def _upper_triangle(out: Tensor, x: Tensor, diagonal: Size) -> Tensor:
    return x.masked_fill(torch.arange(x.shape[-1]) < places(x.shape[-2], 0, 2) + diagonal, 0)
