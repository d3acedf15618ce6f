"""Rules for pooling.

TensorRT's pooling layer is used only for whole windows. ``ceil_mode`` becomes explicit padding, and dilation
and the indices of maxima are computed with gathers.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.converters.passes.rules.registry import RULES, aten, emit_like, require
from trtquant.converters.passes.rules.scalars import wide
from trtquant.converters.passes.rules.shapes import Size, along, is_static, per_axis, same

_AVERAGE = {2: aten.avg_pool2d.default, 3: aten.avg_pool3d.default}
_MAXIMUM = {2: aten.max_pool2d.default, 3: aten.max_pool3d.default}


def _pooled(op: object, like: Tensor, x: Tensor, kernel: list[int], *options: Any) -> Tensor:
    """Emits the pooling layer. TensorRT needs a batch axis, so an unbatched input gets one."""
    if x.ndim == len(kernel) + 1:
        return _pooled(op, x.new_empty(1, *like.shape), x[None], kernel, *options)[0]
    return emit_like(like, op, x, kernel, *options)


def _overhang(out: Tensor, x: Tensor, kernel: list[int], stride: list[int], padding: list[int]) -> list[Size]:
    """How far the last window reaches beyond the padding on each axis, in the order that ``pad`` takes."""
    axes = zip(out.shape[::-1], x.shape[::-1], kernel[::-1], stride[::-1], padding[::-1], strict=False)
    return [
        side for new, old, k, s, p in axes for side in (0, torch.sym_max((new - 1) * s + k - old - 2 * p, 0))
    ]


def _check_rounding(ceil: bool, x: Tensor, kernel: list[int], stride: list[int], padding: list[int]) -> None:
    """Refuses ``ceil_mode`` on a dynamic axis if the formula for the output size changes within the range.

    PyTorch drops a last window that starts in the padding, and export records only what the example inputs
    did.
    """
    sizes: Sequence[Size] = x.shape[-len(kernel) :]
    for size, k, s, p in zip(sizes, kernel, stride, padding, strict=True):
        # This looks at the size's own expression, because `same` would trust the guard that export added.
        is_decided = not ceil or p + s <= k or is_static(size) or (size.node.expr % s).is_number
        require(
            is_decided,
            "with ceil_mode, export fixes whether its last window counts. Make the dynamic size a multiple "
            "of the stride",
        )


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
    kernel, stride, padding = per_axis(rank, kernel, stride or kernel, padding)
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
    kernel, stride, padding, dilation = per_axis(rank, kernel, stride or kernel, padding, dilation)
    dilated_kernel = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    _check_rounding(ceil, x, dilated_kernel, stride, padding)
    windows = []
    axes = zip(out[0].shape[-rank:], x.shape[-rank:], kernel, stride, padding, dilation, strict=True)
    for new, old, k, s, p, d in axes:
        index = torch.arange(new)[:, None] * s - p + torch.arange(k) * d
        windows.append((index, (index >= 0) & (index < old)))
    values, indices = _greatest_in(x, windows)
    if max(dilation) == 1 and x.is_floating_point():
        if ceil:
            x = torch.constant_pad_nd(x, _overhang(out[0], x, kernel, stride, padding), -math.inf)
        values = _pooled(_MAXIMUM[rank], out[0], x, kernel, stride, padding)
    return values, indices


def _picked(x: Tensor, axis: int, index: Tensor, is_inside: Tensor, neutral: Any) -> Tensor:
    """Gathers the windows along ``axis``, which is counted from the end.

    That axis becomes two: the window, and the position within the window.
    """
    values: Tensor = aten.index(x, [None] * (x.ndim + axis) + [index * is_inside])
    return values.masked_fill(~is_inside.reshape(*index.shape, *[1] * (-axis - 1)), neutral)


def _greatest_in(x: Tensor, windows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The maximum of each window, and its index.

    The axes are reduced from the last to the first, so that a tie goes to the first value in memory, as in
    PyTorch.
    """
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
            counts = along(is_inside.sum(1), axis, x.ndim)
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
