"""Simulates convolution, pooling, padding and resizing. Each computes in float32 and rounds once."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trtquant.network.layers import Dims, Weights
from trtquant.network.values import as_tensor, only, require, same_type, wide


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> Tensor:
    sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return functional.pad(x, sides, value=value)


def _paddings(
    sizes: Sequence[int], windows: Sequence[int], strides: Dims, before: Dims, after: Dims, mode: str
) -> tuple[Sequence[int], Sequence[int]]:
    if mode.startswith("EXPLICIT"):
        return before, after
    axes = zip(sizes, windows, strides, strict=True)
    totals = [max(0, (-(-size // stride) - 1) * stride + window - size) for size, window, stride in axes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def convolution(
    x: Tensor,
    kernel_input: Tensor | None = None,
    bias_input: Tensor | None = None,
    *,
    transposed: bool = False,
    kernel: Weights,
    bias: Weights,
    kernel_size_nd: Dims,
    num_output_maps: int,
    num_groups: int,
    stride_nd: Dims,
    dilation_nd: Dims,
    padding_nd: Dims,
    pre_padding: Dims,
    post_padding: Dims,
    padding_mode: str,
) -> Tensor:
    """``padding_nd`` only repeats ``pre_padding``. A transposed convolution's padding crops its result."""
    same_modes = () if transposed else ("SAME_UPPER", "SAME_LOWER")
    only("padding_mode", padding_mode, "EXPLICIT_ROUND_DOWN", *same_modes)
    whole, part = (x.shape[1], num_output_maps) if transposed else (num_output_maps, x.shape[1])
    shape = (whole, part // num_groups, *kernel_size_nd)
    weight = as_tensor(kernel, shape) if kernel_input is None else kernel_input
    require(weight.shape == shape, f"its kernel must be {list(shape)}, but is {list(weight.shape)}")
    if bias_input is None and bias.count:
        bias_input = as_tensor(bias, (num_output_maps,))
    offset = None if bias_input is None else bias_input.float().flatten()
    rank, options = len(kernel_size_nd), {"stride": stride_nd, "dilation": dilation_nd, "groups": num_groups}
    if transposed:
        y = getattr(functional, f"conv_transpose{rank}d")(x.float(), weight.float(), **options)
        y = _padded(y, [-n for n in pre_padding], [-n for n in post_padding])
        y = y if offset is None else y + offset.view(-1, *[1] * rank)
    else:
        windows = [(size - 1) * step + 1 for size, step in zip(kernel_size_nd, dilation_nd, strict=True)]
        sides = _paddings(x.shape[2:], windows, stride_nd, pre_padding, post_padding, padding_mode)
        y = getattr(functional, f"conv{rank}d")(_padded(x.float(), *sides), weight.float(), offset, **options)
    result: Tensor = y.to(same_type(x, weight))
    return result


def pooling(
    x: Tensor,
    *,
    type: str,
    window_size_nd: Dims,
    stride_nd: Dims,
    padding_nd: Dims,
    pre_padding: Dims,
    post_padding: Dims,
    padding_mode: str,
    average_count_excludes_padding: bool,
    blend_factor: float,
) -> Tensor:
    """Rounding up adds a last window only if it starts inside the input or in the padding before it."""
    only("type", type, "MAX", "AVERAGE")
    rank = len(window_size_nd)
    sizes = x.shape[-rank:]
    before, after = _paddings(sizes, window_size_nd, stride_nd, pre_padding, post_padding, padding_mode)
    extra = [0] * rank
    if padding_mode == "EXPLICIT_ROUND_UP":
        for axis, (size, window, step) in enumerate(zip(sizes, window_size_nd, stride_nd, strict=True)):
            room = size + before[axis] + after[axis] - window
            extra[axis] = -room % step if -(-room // step) * step < size + before[axis] else 0

    def windows(values: Tensor, padding: float, beyond: float) -> Tensor:
        values = _padded(_padded(values, before, after, padding), [0] * rank, extra, beyond)
        for axis, (window, step) in enumerate(zip(window_size_nd, stride_nd, strict=True)):
            values = values.unfold(x.ndim - rank + axis, window, step)
        return values.flatten(-rank)

    if type == "MAX":
        return windows(x.float(), -math.inf, -math.inf).amax(-1).to(x.dtype)
    ones = torch.ones(*[1] * (x.ndim - rank), *sizes)
    counts = windows(ones, 0 if average_count_excludes_padding else 1, 0)
    return (windows(x.float(), 0, 0).sum(-1) / counts.sum(-1)).to(x.dtype)


def padding(x: Tensor, *, pre_padding_nd: Dims, post_padding_nd: Dims) -> Tensor:
    return _padded(x, pre_padding_nd, post_padding_nd)


def resize(
    x: Tensor,
    shape_input: Tensor | None = None,
    *,
    shape: Dims | None,
    scales: Sequence[float] | None,
    resize_mode: str,
    coordinate_transformation: str,
    nearest_rounding: str,
    selector_for_single_pixel: str,
    cubic_coeff: float,
    exclude_outside: int,
) -> Tensor:
    """Resizes one axis at a time. Coordinates follow the ratio of the sizes, and not ``scales``."""
    only("resize_mode", resize_mode, "NEAREST", "LINEAR")
    if shape_input is not None or shape:
        sizes = list(shape or ()) if shape_input is None else shape_input.tolist()
    else:
        sizes = [math.floor(size * scale) for size, scale in zip(x.shape, scales or (), strict=True)]
    y = wide(x)
    for axis, (old, new) in enumerate(zip(x.shape, sizes, strict=True)):
        if old == new:
            continue
        index = torch.arange(new, dtype=torch.float64)
        at = {
            "ASYMMETRIC": index * old / new,
            "HALF_PIXEL": (index + 0.5) * old / new - 0.5,
            "ALIGN_CORNERS": index * (old - 1) / max(new - 1, 1),
        }[coordinate_transformation].clamp(0, old - 1)
        at = at * 0 if new == 1 and selector_for_single_pixel == "UPPER" else at
        if resize_mode == "NEAREST":
            nearest = {
                "FLOOR": at.floor(),
                "CEIL": at.ceil(),
                "HALF_UP": (at + 0.5).floor(),
                "HALF_DOWN": (at - 0.5).ceil(),
            }
            y = y.index_select(axis, nearest[nearest_rounding].long())
        else:
            ends = (y.index_select(axis, end.long()) for end in (at.floor(), at.ceil()))
            y = torch.lerp(next(ends), next(ends), at.frac().float().view(-1, *[1] * (x.ndim - axis - 1)))
    return y.to(x.dtype)
