"""Matrix products and convolutions, in the forms for which Torch-TensorRT's converters are right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.torch_trt import IS_RTX
from trtquant.converters.passes.rules.registry import (
    aten,
    check_pairs,
    emit_like,
    is_static,
    require,
    rule,
    same,
    wide,
)


@rule(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot, aten._int_mm)
def _matmul(out: Tensor, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    a, b = a.to(out.dtype), b.to(out.dtype)
    if a.ndim == 1 or b.ndim == 1:
        return torch.matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b).reshape(
            out.shape
        )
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
    """PyTorch scales the product before it rounds it, so a small factor goes in first, where it prevents
    an overflow."""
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
    """What ``bilinear`` exports."""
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
    require(is_static(x.shape[0]), "it needs a fixed number of rows")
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
    require(x.is_floating_point(), "TensorRT convolves only floats")
    require(is_static(*weight.shape, *padding), "TensorRT needs a kernel and a padding of fixed size")
    rank = x.ndim - 2
    stride, padding, dilation, extra = (
        list(n) * (rank // len(n)) for n in (stride, padding, dilation, extra)
    )
    if transposed and rank == 1:
        options = [*stride, 1], [*padding, 0], [*dilation, 1], True, [*extra, 0], groups
        return torch.convolution(x.unsqueeze(-1), weight.unsqueeze(-1), bias, *options).squeeze(-1)
    if (
        transposed and IS_RTX and max(stride) > 1 and max(dilation) > 1
    ):  # TensorRT-RTX takes only one of the two.
        for axis, step in enumerate(dilation, 2):
            spread = [*weight.shape[:axis], (weight.shape[axis] - 1) * step + 1, *weight.shape[axis + 1 :]]
            weight = weight.new_zeros(spread).slice_scatter(weight, axis, step=step)
        return torch.convolution(x, weight, bias, stride, padding, [1] * rank, True, extra, groups)
    if transposed and IS_RTX and x.dtype == torch.bfloat16:  # Its builder fails on that.
        floats = x.float(), weight.float(), None if bias is None else bias.float()
        return torch.convolution(*floats, stride, padding, dilation, True, extra, groups)
    if transposed and any(more > less for more, less in zip(extra, padding, strict=True)):
        # TensorRT would need a negative padding, whose meaning it does not state.
        y = torch.convolution(x, weight, None, stride, [0] * rank, dilation, True, [0] * rank, groups)
        sides = [
            side
            for less, more in zip(padding[::-1], extra[::-1], strict=True)
            for side in (-less, more - less)
        ]
        y = torch.constant_pad_nd(y, sides)
        return y if bias is None else y + bias.reshape(-1, *[1] * rank)
    return emit_like(
        out, aten.convolution.default, x, weight, bias, stride, padding, dilation, transposed, extra, groups
    )
