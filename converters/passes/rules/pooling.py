"""Pooling. TensorRT's layer gets only whole windows, with no rounding up, dilation or indices."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.converters.passes.rules.registry import (
    RULES,
    Size,
    aten,
    emit_like,
    is_static,
    require,
    same,
    wide,
)

_AVERAGE = {2: aten.avg_pool2d.default, 3: aten.avg_pool3d.default}
_MAXIMUM = {2: aten.max_pool2d.default, 3: aten.max_pool3d.default}


def _each(rank: int, values: Sequence[int]) -> list[int]:
    return list(values) * (rank // len(values))


def _pooled(op: object, like: Tensor, x: Tensor, kernel: list[int], *options: Any) -> Tensor:
    """With a batch axis, which TensorRT needs."""
    if x.ndim == len(kernel) + 1:
        return _pooled(op, x.new_empty(1, *like.shape), x[None], kernel, *options)[0]
    return emit_like(like, op, x, kernel, *options)


def _overhang(out: Tensor, x: Tensor, kernel: list[int], stride: list[int], padding: list[int]) -> list[Size]:
    """How far the last window reaches beyond the padding, as the sides that ``pad`` takes."""
    axes = zip(out.shape[::-1], x.shape[::-1], kernel[::-1], stride[::-1], padding[::-1], strict=False)
    return [
        side for new, old, k, s, p in axes for side in (0, torch.sym_max((new - 1) * s + k - old - 2 * p, 0))
    ]


def _check_rounding(ceil: bool, x: Tensor, kernel: list[int], stride: list[int], padding: list[int]) -> None:
    """PyTorch drops a last window that starts in the padding, and export keeps what the example did."""
    sizes: Sequence[Size] = x.shape[-len(kernel) :]
    for size, k, s, p in zip(sizes, kernel, stride, padding, strict=True):
        # The size's own expression, since `same` would trust the guard that export has added.
        is_decided = not ceil or p + s <= k or is_static(size) or (size.node.expr % s).is_number
        require(is_decided, "export fixes whether its last window counts. Use a multiple of the stride")


def _sides(padding: list[int]) -> list[int]:
    return [side for amount in padding[::-1] for side in (amount, amount)]


def _average(
    rank: int,
    out: Tensor,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    padded: bool,
    divisor: Any,
) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    kernel, stride, padding = (_each(rank, n) for n in (kernel, stride or kernel, padding))
    if not ceil and divisor is None:
        return _pooled(_AVERAGE[rank], out, x, kernel, stride, padding, False, padded)
    _check_rounding(ceil, x, kernel, stride, padding)
    overhang = _overhang(out, x, kernel, stride, padding)

    def means(values: Tensor, border: int) -> Tensor:
        values = torch.constant_pad_nd(torch.constant_pad_nd(values, _sides(padding), border), overhang)
        like = values.new_empty(*values.shape[:-rank], *out.shape[-rank:])
        return _pooled(_AVERAGE[rank], like, values, kernel, stride, [0] * rank, False, True)

    if divisor is not None:
        return means(wide(x), 0) * (math.prod(kernel) / divisor)
    return means(wide(x), 0) / means(torch.ones(*[1] * (x.ndim - rank), *x.shape[-rank:]), int(padded))


def _maximum(
    rank: int, out: Any, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> tuple[Tensor, Tensor]:
    kernel, stride, padding, dilation = (
        _each(rank, n) for n in (kernel, stride or kernel, padding, dilation)
    )
    _check_rounding(
        ceil, x, [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)], stride, padding
    )
    windows = []
    for new, old, k, s, p, d in zip(
        out[0].shape[-rank:], x.shape[-rank:], kernel, stride, padding, dilation, strict=True
    ):
        index = torch.arange(new)[:, None] * s - p + torch.arange(k) * d
        windows.append((index, (index >= 0) & (index < old)))
    values, indices = _greatest_in(x, windows)
    if max(dilation) == 1 and x.is_floating_point():
        if ceil:
            x = torch.constant_pad_nd(x, _overhang(out[0], x, kernel, stride, padding), -math.inf)
        values = _pooled(_MAXIMUM[rank], out[0], x, kernel, stride, padding)
    return values, indices


def _picked(x: Tensor, axis: int, index: Tensor, is_inside: Tensor, neutral: Any) -> Tensor:
    """The axis becomes two: the windows, and the places in each."""
    values: Tensor = aten.index(x, [None] * (x.ndim + axis) + [index * is_inside])
    return values.masked_fill(~is_inside.reshape(*index.shape, *[1] * (-axis - 1)), neutral)


def _greatest_in(x: Tensor, windows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Axis by axis from the last, so that of equal values the first in memory is found, as in PyTorch."""
    area = x.shape[-len(windows) :]
    at = torch.arange(math.prod(area)).reshape(area).expand(x.shape)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    for axis in range(-1, -len(windows) - 1, -1):
        values = _picked(x, axis, *windows[axis], lowest)
        best = values.argmax(axis, keepdim=True)
        x, at = values.amax(axis), _picked(at, axis, *windows[axis], 0).gather(axis, best).squeeze(axis)
    return x, at


def _adaptive_windows(old: Size, new: Size) -> tuple[Tensor, Tensor]:
    order = torch.arange(new)[:, None]
    index = order * old // new + torch.arange((old + new - 1) // new + 1)
    return index, index * new < (order + 1) * old


def _adaptive_average(rank: int, out: Tensor, x: Tensor, sizes: Any) -> Tensor:
    olds, news = x.shape[-rank:], out.shape[-rank:]
    if all(same(new, 1) for new in news):
        return x.mean(list(range(-rank, 0)), keepdim=True)
    if is_static(*olds, *news) and not any(old % new for old, new in zip(olds, news, strict=True)):
        result: Tensor = _AVERAGE[rank](x, [old // new for old, new in zip(olds, news, strict=True)])
        return result
    x = wide(x)
    for axis in range(-rank, 0):
        if not same(olds[axis], news[axis]):
            index, is_inside = _adaptive_windows(olds[axis], news[axis])
            counts = is_inside.sum(1).reshape(-1, *[1] * (-axis - 1))
            x = _picked(x, axis, index, is_inside, 0).sum(axis) / counts
    return x


def _adaptive_maximum(rank: int, out: Any, x: Tensor, sizes: Any) -> tuple[Tensor, Tensor]:
    return _greatest_in(x, list(map(_adaptive_windows, x.shape[-rank:], out[0].shape[-rank:])))


for _rank in (2, 3):
    for _name, _rule in (
        ("avg_pool{}d", _average),
        ("max_pool{}d_with_indices", _maximum),
        ("_adaptive_avg_pool{}d", _adaptive_average),
        ("adaptive_max_pool{}d", _adaptive_maximum),
    ):
        RULES[getattr(aten, _name.format(_rank))] = functools.partial(_rule, _rank)
