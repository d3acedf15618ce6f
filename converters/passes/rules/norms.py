"""Rules for layer, group and batch normalization. The other norms use PyTorch's decompositions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.converters.passes.rules.registry import aten, emit_like, rule
from trtquant.converters.passes.rules.scalars import wide
from trtquant.converters.passes.rules.shapes import Size, along, is_static


def _statistics(rows: Tensor, epsilon: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal standard deviation, which the op returns but inference seldom uses."""
    mean = wide(rows).mean(-1, keepdim=True)
    variance = (wide(rows) - mean).square().mean(-1, keepdim=True)
    return mean.reshape(like.shape), (variance + epsilon).rsqrt().reshape(like.shape)


def _factors(x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    return [
        torch.full(shape, neutral, dtype=x.dtype) if given is None else given.to(x.dtype)
        for given, neutral in ((weight, 1), (bias, 0))
    ]


@rule(aten.native_layer_norm)
def _layer_norm(out: Any, x: Tensor, shape: Sequence[Size], weight: Any, bias: Any, epsilon: float) -> Any:
    if not is_static(*shape) or x.ndim == len(shape):
        return NotImplemented
    y = emit_like(x, aten.layer_norm.default, x, list(shape), *_factors(x, shape, weight, bias), epsilon)
    return y, *_statistics(x.flatten(-len(shape)), epsilon, out[1])


@rule(aten.native_group_norm)
def _group_norm(
    out: Any,
    x: Tensor,
    weight: Any,
    bias: Any,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    epsilon: float,
) -> Any:
    if not is_static(channels) or x.ndim < 3:
        return NotImplemented
    y = emit_like(x, aten.group_norm.default, x, groups, *_factors(x, [channels], weight, bias), epsilon)
    return y, *_statistics(x.reshape(batch, groups, channels // groups * area), epsilon, out[1])


@rule(aten._native_batch_norm_legit_no_training)
def _batch_norm(
    out: Any,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> Any:
    """When the statistics are constants, the scale and the shift are each folded to one constant."""
    weight, bias = _factors(wide(mean), mean.shape, weight, bias)
    scale = weight * (wide(variance) + epsilon).rsqrt()
    scale, shift = (along(part, 1, x.ndim) for part in (scale, bias - mean * scale))
    return x * scale + shift, *(torch.zeros(0) for _ in out[1:])
