"""Rules for arithmetic, comparisons and casts.

TensorRT promotes no dtypes, so these rules cast the operands as PyTorch would.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtquant.converters.passes.rules.registry import (
    RECORDER,
    RULES,
    aten,
    emit,
    emit_like,
    prims,
    require,
    rule,
)
from trtquant.converters.passes.rules.scalars import HALVES, as_tensor, python_type

_OF_FLOATS = (
    *(aten.exp, aten.log, aten.sqrt, aten.erf, aten.sigmoid, aten.sin, aten.cos, aten.tan, aten.asin),
    *(aten.acos, aten.atan, aten.sinh, aten.cosh, aten.tanh, aten.asinh, aten.acosh, aten.atanh),
)
_ON_BOOLEANS: dict[object, object] = {
    aten.add.Tensor: aten.logical_or.default,
    aten.maximum.default: aten.logical_or.default,
    aten.mul.Tensor: aten.logical_and.default,
    aten.minimum.default: aten.logical_and.default,
}


def layer(
    op: object, *operands: Tensor, dtype: torch.dtype | None = None, rest: tuple[Any, ...] = ()
) -> Tensor:
    """Emits one pointwise layer, on the operands as they were before any ``expand``.

    The layer broadcasts by itself, whereas an expanded constant would be stored at its full size.
    """
    shape = _broadcast(operands)
    sources = [RECORDER.get().unexpanded(operand) for operand in operands]
    result = emit(op, *sources, *rest, shape=_broadcast(sources), dtype=dtype or operands[-1].dtype)
    return result if all(map(operator.is_, sources, operands)) else result.expand(shape)


def _broadcast(operands: Any) -> Any:
    return operands[0].shape if len(operands) == 1 else torch.broadcast_shapes(*(x.shape for x in operands))


def computing_type(dtype: torch.dtype, *operands: Any) -> torch.dtype:
    """A 16-bit dtype is used only if it holds each operand exactly. In float16, 65536 would be infinite."""
    return dtype if dtype not in HALVES or all(_fits(x, dtype) for x in operands) else torch.float32


def _fits(x: Any, dtype: torch.dtype) -> bool:
    if isinstance(x, Tensor):
        return x.dtype in (dtype, torch.bool)
    if not isinstance(x, int | float):
        return False
    limits = torch.finfo(dtype)
    in_range = limits.tiny <= abs(x) <= limits.max
    return x == 0 or not math.isfinite(x) or (in_range and math.frexp(x)[0] % (limits.eps / 2) == 0)


def _arithmetic(op: object, out: Tensor, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    dtype = computing_type(out.dtype, a, b)
    if not (isinstance(alpha, int | float) and alpha == 1):
        dtype = torch.float32 if dtype in HALVES else dtype
        b = as_tensor(b, dtype) * as_tensor(alpha, dtype)
    op = _ON_BOOLEANS[op] if dtype == torch.bool else op
    return layer(op, as_tensor(a, dtype), as_tensor(b, dtype))


for _op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.maximum.default, aten.minimum.default):
    RULES[_op.overloadpacket] = functools.partial(_arithmetic, _op)


@rule(aten.rsub)
def _reverse_subtract(out: Tensor, a: Tensor, b: Any, alpha: Any) -> Tensor:
    return _arithmetic(aten.sub.Tensor, out, b, a, alpha)


@rule(aten.div)
def _divide(out: Tensor, a: Any, b: Any, mode: str | None = None) -> Tensor:
    if mode is None:
        return _arithmetic(aten.div.Tensor, out, a, b)
    # PyTorch truncates the rounded quotient, but takes the floor of the exact quotient.
    if mode == "trunc" and out.is_floating_point():
        is_number = not isinstance(b, Tensor) or not b.ndim
        return torch.div(as_tensor(a, torch.float32 if is_number else out.dtype), b).trunc()
    return _quotient_and_rest(out.dtype, a, b, floor=mode == "floor")[0]


@rule(aten.floor_divide)
def _floor_divide(out: Tensor, a: Any, b: Any) -> Tensor:
    return _quotient_and_rest(out.dtype, a, b, floor=True)[0]


@rule(aten.remainder)
def _remainder(out: Tensor, a: Any, b: Any) -> Tensor:
    return _quotient_and_rest(out.dtype, *(as_tensor(x, out.dtype) for x in (a, b)), floor=True)[1]


@rule(aten.fmod)
def _fmod(out: Tensor, a: Any, b: Any) -> Tensor:
    return _quotient_and_rest(out.dtype, *(as_tensor(x, out.dtype) for x in (a, b)), floor=False)[1]


def _quotient_and_rest(dtype: torch.dtype, a: Any, b: Any, *, floor: bool) -> tuple[Tensor, Tensor]:
    a, b = (as_tensor(x, torch.float32 if dtype in HALVES else dtype) for x in (a, b))
    if dtype.is_floating_point:
        quotient = (a / b).floor() if floor else (a / b).trunc()
        rest = torch.where(quotient == 0, a, _less_product(a, quotient, b))
        # The division may have rounded up to a whole number, as 1 / 0.1 does.
        side = b if floor else a
        step = torch.where(rest.sign() == -side.sign(), rest.sign() * b.sign(), 0).where(rest != 0, 0)
        return quotient + step, torch.where(step == 0, rest, rest - step * b)
    quotient = layer(aten.floor_divide.default, a, b)
    if not floor:
        quotient = quotient + ((quotient < 0) & (quotient * b != a))
    return quotient, a - quotient * b


def _less_product(a: Tensor, whole: Tensor, b: Tensor) -> Tensor:
    """``a - whole * b``, computed accurately.

    ``b`` is split into three parts, so that each product is exact while ``whole`` is at most 65536.
    """
    for _ in range(2):
        part = b.bfloat16().float()
        a, b = a - whole * part, b - part
    return a - whole * b


@rule(aten.pow)
def _power(out: Tensor, base: Any, exponent: Any) -> Any:
    is_number = isinstance(exponent, int | float)
    dtype = computing_type(out.dtype, base, exponent)
    if is_number and exponent in (1, 2):
        return base.to(dtype) * base.to(dtype) if exponent == 2 else base
    if dtype.is_floating_point:
        return layer(aten.pow.Tensor_Tensor, as_tensor(base, dtype), as_tensor(exponent, dtype))
    bits = exponent.bit_length() if isinstance(exponent, int) else 63
    base, exponent = as_tensor(base, torch.int64), as_tensor(exponent, torch.int64)
    result = ((exponent >= 0) | (base.abs() == 1)).long()
    for bit in range(bits):  # Exponentiation by squaring.
        result, base = torch.where(exponent // 2**bit % 2 == 1, result * base, result), base * base
    return result


def _compared(op: object, a: Any, b: Any) -> Tensor:
    operands: list[Any] = [x if isinstance(x, Tensor) else python_type(x)(0) for x in (a, b)]
    dtype = torch.result_type(*operands)
    if not dtype.is_floating_point and any(isinstance(x, int) and abs(x) >= 2**31 for x in (a, b)):
        dtype = torch.int64
    dtype = torch.int32 if dtype == torch.bool else dtype
    return layer(op, as_tensor(a, dtype), as_tensor(b, dtype), dtype=torch.bool)


_equal, _less, _greater = (
    functools.partial(_compared, op) for op in (aten.eq.Tensor, aten.lt.Tensor, aten.gt.Tensor)
)
RULES[aten.eq] = lambda out, a, b: _equal(a, b)
RULES[aten.lt] = lambda out, a, b: _less(a, b)
RULES[aten.gt] = lambda out, a, b: _greater(a, b)
RULES[aten.ne] = lambda out, a, b: ~_equal(a, b)
# Negating the opposite comparison would be shorter, but would give True for NaN.
RULES[aten.le] = lambda out, a, b: _less(a, b) | _equal(a, b)
RULES[aten.ge] = lambda out, a, b: _greater(a, b) | _equal(a, b)
RULES[aten.logical_not] = lambda out, x: layer(aten.logical_not.default, x.bool())
RULES[aten.bitwise_not] = lambda out, x: x.logical_not() if x.dtype == torch.bool else -1 - x


def _logical(op: object, out: Tensor, a: Any, b: Any) -> Tensor:
    return layer(op, as_tensor(a, torch.bool), as_tensor(b, torch.bool))


def _bitwise(logical: Any, out: Tensor, a: Any, b: Any) -> Tensor:
    """TensorRT has AND, OR and XOR only for booleans, so an integer is split into its bits."""
    if out.dtype == torch.bool:
        return _logical(logical, out, a, b)
    if logical is aten.logical_and.default and isinstance(b, int) and b & (b + 1) == 0 and 0 <= b < 2**30:
        return as_tensor(a, out.dtype) % (b + 1)
    a, b = as_tensor(a, torch.int64), as_tensor(b, torch.int64)
    powers = 2 ** torch.arange(torch.iinfo(out.dtype).bits - 1)
    bits = logical(*(x.unsqueeze(-1) // powers % 2 == 1 for x in (a, b)))
    result: Tensor = (bits * powers).sum(-1) + logical(a < 0, b < 0) * torch.iinfo(out.dtype).min
    return result


for _name in ("and", "or", "xor"):
    _op = getattr(aten, f"logical_{_name}").default
    RULES[_op] = functools.partial(_logical, _op)
    RULES[getattr(aten, f"bitwise_{_name}")] = functools.partial(_bitwise, _op)


@rule(aten.bitwise_left_shift, aten.__lshift__)
def _shift_left(out: Tensor, x: Any, count: Any) -> Tensor:
    x, count = as_tensor(x, torch.int64), as_tensor(count, torch.int64)
    return torch.where((count < 0) | (count > 63), 0, x * 2 ** count.clamp(0, 63))


@rule(aten.bitwise_right_shift, aten.__rshift__)
def _shift_right(out: Tensor, x: Any, count: Any) -> Tensor:
    x, count = as_tensor(x, torch.int64), as_tensor(count, torch.int64)
    return torch.where((count < 0) | (count > 62), -(x < 0).long(), x // 2 ** count.clamp(0, 62))


@rule(aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar)
def _where(out: Tensor, condition: Tensor, a: Any, b: Any) -> Tensor:
    return layer(aten.where.self, condition.bool(), as_tensor(a, out.dtype), as_tensor(b, out.dtype))


@rule(aten.masked_fill)
def _masked_fill(out: Tensor, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(out, mask, value, x)


@rule(aten.clamp, aten.hardtanh)
def _clamp(out: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    x = x.to(out.dtype)
    x = x if low is None else x.maximum(as_tensor(low, out.dtype))
    return x if high is None else x.minimum(as_tensor(high, out.dtype))


@rule(aten._to_copy, prims.convert_element_type)
def _cast(out: Tensor, x: Tensor, *_: Any) -> Tensor:
    if x.dtype == out.dtype:
        return x
    return x != 0 if out.dtype == torch.bool else layer(aten._to_copy.default, x, dtype=out.dtype)


def _of_floats(op: object, out: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return layer(op, x.to(out.dtype), rest=rest)


def _by_kind(op: object, of_integers: Callable[[Tensor], Tensor], out: Tensor, x: Tensor) -> Tensor:
    return layer(op, x, dtype=out.dtype) if x.is_floating_point() else of_integers(x)


RULES.update({op.default: functools.partial(_of_floats, op.default) for op in (*_OF_FLOATS, aten.leaky_relu)})
_OF_INTEGERS: dict[Any, Callable[[Tensor], Tensor]] = {
    aten.abs: lambda x: x.maximum(-x),
    aten.neg: lambda x: 0 - x,
    aten.sign: lambda x: (x > 0).int() - (x < 0).int(),
    aten.relu: lambda x: x.clamp(min=0),
    **dict.fromkeys((aten.floor, aten.ceil, aten.round), lambda x: x),
    **dict.fromkeys((aten.isnan, aten.isinf), lambda x: torch.zeros_like(x, dtype=torch.bool)),
}
RULES.update({op.default: functools.partial(_by_kind, op.default, f) for op, f in _OF_INTEGERS.items()})


@rule(aten.gelu)
def _gelu(out: Tensor, x: Tensor, approximate: str) -> Tensor:
    return emit_like(x, aten.gelu.default, x, approximate=approximate)


@rule(aten.view.dtype)
def _reinterpret(out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    require(x.dtype == dtype, "TensorRT cannot read a tensor's bytes as another type")
    return x
