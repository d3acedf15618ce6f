"""Math functions that TensorRT lacks, in formulas that are accurate near zero and avoid overflow."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtquant.converters.passes.rules.registry import RULES, aten, rule
from trtquant.converters.passes.rules.scalars import as_tensor, wide

_ERFC_TERMS = 24


def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.5, 2 * (x / (2 + x)).atanh(), (1 + x).log())


def _expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.5, 2 * (x / 2).exp() * (x / 2).sinh(), x.exp() - 1)


def _logarithm(x: Tensor, base: float) -> Tensor:
    """An exact power of the base gives a whole number, because models often take the floor of a logarithm."""
    y = x.log() / math.log(base)
    return torch.where(torch.pow(base, y.round()) == x, y.round(), y)


def _scaled_erfc(x: Tensor) -> Tensor:
    """``exp(x * x) * erfc(x)``. Above 1.5 it is computed as a continued fraction."""
    fraction = x
    for term in range(_ERFC_TERMS, 0, -1):
        fraction = x + (term / 2) / fraction
    return torch.where(x < 1.5, (x * x).exp() * (1 - x.erf()), 1 / (math.sqrt(math.pi) * fraction))


def _is_negative(x: Tensor) -> Tensor:
    """Whether the sign bit is set, which is also true of -0.0."""
    return (x < 0) | (1 / x < 0)


_UNARY: dict[object, Callable[[Tensor], Tensor]] = {
    aten.log1p: _log1p,
    aten.expm1: _expm1,
    aten.log2: lambda x: _logarithm(x, 2.0),
    aten.log10: lambda x: _logarithm(x, 10.0),
    aten.exp2: lambda x: torch.pow(2.0, x),
    aten.reciprocal: lambda x: torch.div(as_tensor(1.0, x.dtype), x),
    aten.rsqrt: lambda x: 1 / x.sqrt(),
    aten.silu: lambda x: x * x.sigmoid(),
    aten.erfc: lambda x: torch.where(x < 1.5, 1 - x.erf(), (-x * x).exp() * _scaled_erfc(x)),
    aten.special_erfcx: _scaled_erfc,
    aten.signbit: _is_negative,
    aten.angle: lambda x: torch.where(x.isnan(), x, (x < 0) * math.pi),
}
RULES.update({op: lambda out, x, f=function: f(x.float()) for op, function in _UNARY.items()})


@rule(aten.trunc)
def _trunc(out: Tensor, x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor())


@rule(aten.round.decimals)
def _round(out: Tensor, x: Tensor, decimals: int) -> Tensor:
    step = 10.0 ** abs(decimals)
    return (wide(x) * step).round() / step if decimals >= 0 else (wide(x) / step).round() * step


@rule(aten.copysign)
def _copysign(out: Tensor, x: Tensor, sign: Any) -> Tensor:
    size = x.to(out.dtype).abs()
    return torch.where(_is_negative(as_tensor(sign, torch.float32)), -size, size)


@rule(aten.atan2)
def _atan2(out: Tensor, y: Tensor, x: Tensor) -> Tensor:
    y, x = y.float(), x.float()
    angle = torch.where(y.abs() == x.abs(), (y != 0).float(), (y / x).abs()).atan()
    return torch.where(_is_negative(x), math.pi - angle, angle).copysign(y)


@rule(aten.hypot)
def _hypot(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.float().abs(), b.float().abs()
    large = a.maximum(b)
    length = large * (1 + torch.where(a == b, 1.0, a.minimum(b) / large) ** 2).sqrt()
    return torch.where(a.isinf() | b.isinf(), math.inf, length)


@rule(aten.fmax)
def _fmax(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | b.isnan(), a, b)


@rule(aten.fmin)
def _fmin(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | b.isnan(), a, b)


@rule(aten.ldexp)
def _ldexp(out: Tensor, x: Tensor, exponent: Tensor) -> Tensor:
    return x.float() * exponent.float().exp2()
