"""Rules for resizing. TensorRT's resize layer is used only where its documentation is unambiguous.

With a fractional scale factor, PyTorch computes coordinates from the factor, while TensorRT may compute them
from the sizes. In nearest-neighbour mode, the last bit of a coordinate can decide which pixel is read. These
cases use gathers with PyTorch's own formulas instead.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.converters.passes.rules.registry import RULES, aten, emit_like, require
from trtquant.converters.passes.rules.scalars import as_tensor, wide
from trtquant.converters.passes.rules.shapes import Size, along, same

_NEAREST = {2: aten.upsample_nearest2d.vec, 3: aten.upsample_nearest3d.vec}
_LINEAR = {2: aten.upsample_bilinear2d.vec, 3: aten.upsample_trilinear3d.vec}


def _axes(out: Tensor, x: Tensor, factors: Sequence[Any]) -> list[tuple[int, Size, Size, float | None]]:
    """Each spatial axis, with its old size, new size and scale factor.

    The ``vec`` overloads pass the factors as one list, and the other overloads as separate arguments.
    """
    rank = x.ndim - 2
    if len(factors) == 1 and not isinstance(factors[0], float):
        factors = factors[0] or [None] * rank
    return list(zip(range(2, x.ndim), x.shape[2:], out.shape[2:], factors, strict=True))


def _step(old: Size, new: Size, factor: float | None) -> Tensor:
    """The distance between two output pixels, in input pixels. It is a float32, as in PyTorch."""
    return as_tensor(1 / factor, torch.float32) if factor else as_tensor(old, torch.float32) / new


def _nearest(centre: float, out: Tensor, x: Tensor, sizes: Any, *factors: Any) -> Tensor:
    axes = _axes(out, x, factors)
    # With these factors, every coordinate is exact in binary floating point.
    is_exact = all(
        any(factor == k if factor else same(new, old * k) for k in (1, 2, 4, 8, 16))
        for _, old, new, factor in axes
    )
    if is_exact and x.is_floating_point() and len(axes) in _NEAREST:
        return emit_like(out, _NEAREST[len(axes)], x, list(out.shape[2:]), None)
    for axis, old, new, factor in axes:
        order = torch.arange(new)
        index = ((order + centre) * _step(old, new, factor)).long()
        # PyTorch's 2-D kernel ignores the factor if the size is unchanged or doubled.
        if not centre and len(axes) == 2:
            count = as_tensor(new, torch.int64)
            index = torch.where(count == old, order, torch.where(count == 2 * old, order // 2, index))
        x = x.index_select(axis, index.clamp(max=old - 1))
    return x


def _coordinates(old: Size, new: Size, factor: float | None, corners: bool) -> Tensor:
    order = torch.arange(new).float()
    if corners:
        return order * (as_tensor(old - 1, torch.float32) / as_tensor(new - 1, torch.float32).clamp(min=1))
    return (order + 0.5) * _step(old, new, factor) - 0.5


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def _cubic(a: float, distance: Tensor) -> Tensor:
    """Keys' cubic convolution kernel."""
    d = distance.abs()
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return torch.where(d < 1, near, torch.where(d < 2, far, 0))


def _interpolated(taps: int, out: Tensor, x: Tensor, sizes: Any, corners: bool, *factors: Any) -> Tensor:
    require(x.is_floating_point(), "TensorRT interpolates only floats. Cast the input to a float dtype")
    axes = _axes(out, x, factors)
    follows_sizes = corners or all(not factor or factor % 1 == 0 for *_, factor in axes)
    if taps == 2 and follows_sizes and len(axes) in _LINEAR:
        return emit_like(out, _LINEAR[len(axes)], x, list(out.shape[2:]), corners, None)
    x = wide(x)
    for axis, old, new, factor in axes:
        at = _coordinates(old, new, factor, corners)
        if taps == 2:  # PyTorch copies an axis whose size is unchanged, whatever the factor is.
            at = torch.where(as_tensor(new, torch.int64) == old, torch.arange(new), at.clamp(min=0))
        total = None
        for tap in range(1 - taps // 2, 1 + taps // 2):
            index = at.floor() + tap
            weights = _triangle(at - index) if taps == 2 else _cubic(-0.75, at - index)
            term = x.index_select(axis, index.long().clamp(0, old - 1)) * along(weights, axis, x.ndim)
            total = term if total is None else total + term
        assert total is not None
        x = total
    return x


def _antialiased(taps: int, out: Tensor, x: Tensor, sizes: Any, corners: bool, *factors: Any) -> Tensor:
    """The filter widens as the image shrinks, so each axis is resized by a matmul with its weights."""
    require(x.is_floating_point(), "TensorRT interpolates only floats. Cast the input to a float dtype")
    x = wide(x)
    for axis, old, new, factor in _axes(out, x, factors):
        if not same(old, new):
            step = _step(old - 1, torch.sym_max(new - 1, 1), None) if corners else _step(old, new, factor)
            step = step * (as_tensor(new, torch.int64) > 1) if corners else step
            offsets = torch.arange(old)[:, None] + 0.5 - (torch.arange(new) + 0.5) * step
            distance = offsets / step.clamp(min=1)
            weights = _triangle(distance) if taps == 2 else _cubic(-0.5, distance)
            totals = weights.sum(0)
            resized = x.movedim(axis, -1) @ (weights / totals.masked_fill(totals == 0, math.inf))
            x = resized.movedim(-1, axis)
    return x


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    RULES[getattr(aten, f"upsample_nearest{_rank}d")] = functools.partial(_nearest, 0.0)
    RULES[getattr(aten, f"_upsample_nearest_exact{_rank}d")] = functools.partial(_nearest, 0.5)
    RULES[getattr(aten, f"upsample_{_linear}{_rank}d")] = functools.partial(_interpolated, 2)
RULES[aten.upsample_bicubic2d] = functools.partial(_interpolated, 4)
RULES[aten._upsample_bilinear2d_aa] = functools.partial(_antialiased, 2)
RULES[aten._upsample_bicubic2d_aa] = functools.partial(_antialiased, 4)
