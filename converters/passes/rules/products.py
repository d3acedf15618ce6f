"""Rules that rewrite matmuls and convolutions as calls that Torch-TensorRT converts correctly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.torch_trt import IS_RTX
from trtquant.converters.passes.rules.registry import aten, check_pairs, emit_like, require, rule
from trtquant.converters.passes.rules.scalars import wide
from trtquant.converters.passes.rules.shapes import along, is_static, per_axis, same, with_size


@rule(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot, aten._int_mm)
def _matmul(out: Tensor, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    a, b = a.to(out.dtype), b.to(out.dtype)
    if a.ndim == 1 or b.ndim == 1:
        product = torch.matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
        return product.reshape(out.shape)
    if same(a.shape[-1], 0):
        return torch.zeros(out.shape)
    if out.is_floating_point():
        return emit_like(out, aten.matmul.default, a, b)
    check_pairs(a.shape[-1], *out.shape)
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


@rule(aten.linear)
def _linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_plain = x.ndim > 1 and weight.ndim == 2 and out.is_floating_point() and not same(weight.numel(), 0)
    y = emit_like(out, aten.linear.default, x, weight, None) if is_plain else x @ weight.t()
    return y if bias is None else y + bias


def _plus_product(x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    """``beta * x + alpha * (a @ b)``.

    PyTorch scales the product before rounding it. So an ``alpha`` below 1 is applied before the matmul, where
    it prevents an overflow.
    """
    if not a.is_floating_point():
        alpha, beta = int(alpha), int(beta)
    product = a @ b if alpha == 1 else (a * alpha) @ b if abs(alpha) < 1 else a @ b * alpha
    return product if beta == 0 else torch.add(product, x, alpha=beta)


@rule(aten.addmm.default, aten.addmv, aten.baddbmm.default)
def _addmm(out: Tensor, x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _plus_product(x, a, b, beta, alpha)


@rule(aten.addbmm)
def _addbmm(out: Tensor, x: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _plus_product(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha)


@rule(aten._trilinear)
def _trilinear(out: Tensor, *args: Any) -> Tensor:
    """Export records this op for ``torch.nn.functional.bilinear``."""
    factors = [wide(x) for x in args[:3]]
    for place, axes in enumerate(args[3:6]):
        for axis in sorted(axes):
            factors[place] = factors[place].unsqueeze(axis)
    check_pairs(*torch.broadcast_shapes(*(x.shape for x in factors)))
    return (factors[0] * factors[1] * factors[2]).sum(args[6])


@rule(aten._cdist_forward)
def _distances(out: Tensor, a: Tensor, b: Tensor, p: float, *_: Any) -> Tensor:
    check_pairs(a.shape[-1], *out.shape)
    result: Tensor = torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, dim=-1)
    return result


@rule(aten._pdist_forward)
def _distances_within(out: Tensor, x: Tensor, p: float) -> Tensor:
    require(is_static(x.shape[0]), "it needs a static number of rows")
    first, second = torch.triu_indices(len(x), len(x), 1)
    result: Tensor = torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)
    return result


@rule(aten.convolution.default)
def _convolution(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Tensor:
    require(x.is_floating_point(), "TensorRT has no integer convolution. Cast the input to a float dtype")
    require(is_static(*weight.shape, *padding), "TensorRT needs a kernel and a padding of static size")
    rank = x.ndim - 2
    stride, padding, dilation, extra = per_axis(rank, stride, padding, dilation, extra)
    if transposed and rank == 1:
        options = [*stride, 1], [*padding, 0], [*dilation, 1], True, [*extra, 0], groups
        return torch.convolution(x.unsqueeze(-1), weight.unsqueeze(-1), bias, *options).squeeze(-1)
    # TensorRT-RTX cannot build a transposed convolution that has both a stride and a dilation. So the
    # dilation is applied to the kernel instead, by inserting zeros.
    if transposed and IS_RTX and max(stride) > 1 and max(dilation) > 1:
        for axis, step in enumerate(dilation, 2):
            spread = with_size(weight, axis, (weight.shape[axis] - 1) * step + 1)
            weight = weight.new_zeros(spread).slice_scatter(weight, axis, step=step)
        return torch.convolution(x, weight, bias, stride, padding, [1] * rank, True, extra, groups)
    # TensorRT-RTX cannot build a transposed convolution in bfloat16, so it runs in float32.
    if transposed and IS_RTX and x.dtype == torch.bfloat16:
        floats = x.float(), weight.float(), None if bias is None else bias.float()
        return torch.convolution(*floats, stride, padding, dilation, True, extra, groups)
    if transposed and any(more > less for more, less in zip(extra, padding, strict=True)):
        # This output padding would need a negative padding in TensorRT, whose meaning is not documented.
        y = torch.convolution(x, weight, None, stride, [0] * rank, dilation, True, [0] * rank, groups)
        axes = zip(padding[::-1], extra[::-1], strict=True)
        y = torch.constant_pad_nd(y, [side for less, more in axes for side in (-less, more - less)])
        return y if bias is None else y + along(bias, 1, y.ndim)
    return emit_like(
        out, aten.convolution.default, x, weight, bias, stride, padding, dilation, transposed, extra, groups
    )
