"""Emulates the dtypes that TensorRT lacks, by computing in a *carrier* dtype that it has.

A float64 is carried as a float32, and a small integer as an int32 that is wrapped around to the small type's
range. A complex number is carried as its real and imaginary parts.

Each op converts its arguments and its results. Two opposite conversions in a row cancel when legalize.py adds
them to the graph. Ops whose arguments are all constants are folded in PyTorch, and keep their full precision.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from trtquant.converters.passes.rules.registry import RECORDER, aten, prims, require
from trtquant.converters.passes.rules.scalars import as_tensor

CARRIERS = {
    torch.float64: torch.float32,
    torch.int8: torch.int32,
    torch.uint8: torch.int32,
    torch.int16: torch.int32,
}
_NATIVE = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool)
# These ops only move values, so their results need no wrapping around. They are also linear, so they can be
# applied to the real and imaginary parts separately.
_MOVES = {
    *(aten.cat, aten.stack, aten.index, aten.index_select, aten.gather, aten.embedding, aten.clone),
    *(aten.reshape, aten._reshape_copy, aten._unsafe_view, aten.repeat, aten.flip, aten.roll, aten.copy),
    *(aten.slice_scatter, aten.select_scatter, aten.index_copy, aten.constant_pad_nd, aten.tril, aten.triu),
    aten.where,
}
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_LINEAR = {aten.rsub, aten.add, aten.sub, aten.neg, aten.sum, aten.mean, aten.cumsum, aten.index_put}
Parts = tuple[Any, Any]


def rewritten(op: Any, out: Any, args: Any, kwargs: Any) -> Any:
    """Computes the call in carrier dtypes. Returns NotImplemented if TensorRT has all of its dtypes."""
    leaves = pytree.tree_leaves((out, args, kwargs))
    types = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor)}
    if any(dtype.is_complex for dtype in types) or any(isinstance(leaf, complex) for leaf in leaves):
        return _complex_call(op, out, args, kwargs)
    if types.issubset(_NATIVE):
        return NotImplemented
    for dtype in types:
        require(dtype in _NATIVE or dtype in CARRIERS, f"TensorRT cannot compute in {dtype}")
    require(op is not aten.view.dtype, "TensorRT cannot read a tensor's bytes as another type")
    if op.overloadpacket in _COMPARISONS and type(args[1]) is int and not args[0].is_floating_point():
        # PyTorch also wraps the Python number around to the tensor's range.
        limits = torch.iinfo(args[0].dtype)
        args = args[0], (args[1] - limits.min) % (1 << limits.bits) + limits.min
    args, kwargs = map_aggregate((args, kwargs), _carried)
    result, moves = op(*args, **kwargs), op.is_view or op.overloadpacket in _MOVES
    if isinstance(out, Tensor):
        return _restored(result, out.dtype, moves)
    return [_restored(part, like.dtype, moves) for part, like in zip(result, out, strict=True)]


def _conversion(op: object, *args: Tensor, dtype: torch.dtype) -> Tensor:
    result: Tensor = RECORDER.get().convert(op, args, dtype)
    return result


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _conversion(aten._to_copy.default, x, dtype=dtype)


def _carried(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return _cast(argument, CARRIERS[argument.dtype]) if argument.dtype in CARRIERS else argument
    if isinstance(argument, float) and argument and math.isfinite(argument):
        # Clamping to float32's range keeps a mask value finite and an epsilon above zero.
        limits = torch.finfo(torch.float32)
        return math.copysign(min(max(abs(argument), limits.tiny), limits.max), argument)
    return CARRIERS.get(argument, argument) if isinstance(argument, torch.dtype) else argument


def _restored(x: Tensor, dtype: torch.dtype, is_in_range: bool) -> Tensor:
    """Converts a result from its carrier dtype back to ``dtype``."""
    if dtype not in CARRIERS:
        return x
    x = x.to(CARRIERS[dtype])
    if not dtype.is_floating_point and not is_in_range:
        limits = torch.iinfo(dtype)
        x = (x - limits.min) % (1 << limits.bits) + limits.min
    return _cast(x, dtype)


def _parts(z: Any) -> Parts:
    """The real and imaginary parts of a tensor or number. The imaginary part of a real value is None."""
    if isinstance(z, complex):
        return z.real, z.imag
    if not isinstance(z, Tensor) or not z.is_complex():
        return z, None
    real, imaginary = (
        _conversion(op, z, dtype=z.dtype.to_real()) for op in (aten.real.default, aten.imag.default)
    )
    return real, imaginary


def _bilinear(op: Any, a: Any, b: Any) -> Parts:
    (ar, ai), (br, bi) = _parts(a), _parts(b)
    if ai is None or bi is None:
        return op(ar, br), op(ar, bi) if ai is None else op(ai, br)
    return op(ar, br) - op(ai, bi), op(ar, bi) + op(ai, br)


def _quotient(a: Any, b: Any) -> Parts:
    (ar, ai), (br, bi) = _parts(a), _parts(b)
    if bi is None:
        return ar / br, ai / br
    ai, size = 0 if ai is None else ai, br * br + bi * bi
    return (ar * br + ai * bi) / size, (ai * br - ar * bi) / size


def _polar(size: Tensor, angle: Tensor) -> Parts:
    return size * angle.cos(), size * angle.sin()


def _conjugate(z: Tensor) -> Parts:
    real, imaginary = _parts(z)
    return real, -imaginary


def _converted(out: Tensor, x: Tensor, *_: Any) -> Any:
    real, imaginary = _parts(x)
    if out.is_complex():
        return real, torch.zeros_like(real) if imaginary is None else imaginary
    return (real != 0) | (imaginary != 0) if out.dtype == torch.bool else real


# Ops whose keyword arguments (dtype, device and so on) are already reflected in ``out``. An entry in this
# table or the next returns the two parts of a complex result, or else the result itself.
_FACTORIES: dict[object, Callable[..., Any]] = {
    **dict.fromkeys((aten._to_copy, prims.convert_element_type), _converted),
    **dict.fromkeys(
        (aten.zeros, aten.zeros_like, aten.new_zeros), lambda out, *_: [torch.zeros(out.shape)] * 2
    ),
    **dict.fromkeys(
        (aten.ones, aten.ones_like, aten.new_ones),
        lambda out, *_: (torch.ones(out.shape), torch.zeros(out.shape)),
    ),
    **dict.fromkeys(
        (aten.full, aten.full_like, aten.new_full),
        lambda out, *args: [torch.full(out.shape, part or 0.0) for part in _parts(args[-1])],
    ),
}
# Ops that have a formula in the real and imaginary parts, if they are called with no keyword arguments.
_FORMULAS: dict[object, Callable[..., Any]] = {
    aten.view_as_complex: lambda x: (x[..., 0], x[..., 1]),
    aten.view_as_real: lambda z: torch.stack(_parts(z), -1),
    aten.complex: lambda real, imaginary: (real, imaginary),
    aten.real: lambda z: _parts(z)[0],
    aten.imag: lambda z: _parts(z)[1],
    aten.polar: _polar,
    aten.exp: lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    aten.abs: lambda z: torch.hypot(*_parts(z)),
    aten.angle: lambda z: torch.atan2(*_parts(z)[::-1]),
    aten.mul: functools.partial(_bilinear, operator.mul),
    aten.div: _quotient,
    aten.reciprocal: lambda z: _quotient(1, z),
    **dict.fromkeys((aten.matmul, aten.mm, aten.bmm), functools.partial(_bilinear, torch.matmul)),
    **dict.fromkeys((aten._conj, aten._conj_physical, aten.conj_physical), _conjugate),
}


def _complex_call(op: Any, out: Any, args: Any, kwargs: Any) -> Any:
    name = op.overloadpacket
    if name is aten.masked_fill:
        return torch.where(args[1], as_tensor(args[2], out.dtype), args[0])
    if name is aten.pow and isinstance(args[1], int) and args[1] > 0:
        return functools.reduce(torch.mul, [args[0]] * args[1])
    if name in _FACTORIES:
        result = _FACTORIES[name](out, *args)
    elif name in _FORMULAS and not kwargs:
        result = _FORMULAS[name](*args)
    else:
        return _on_each_part(op, out, args, kwargs)
    return _joined(out, result) if out.is_complex() else result


def _on_each_part(op: Any, out: Any, args: Any, kwargs: Any) -> Any:
    """Applies a linear op once to the real parts of its arguments, and once to the imaginary parts."""
    name = op.overloadpacket
    is_linear = (op.is_view and op is not aten.view.dtype) or name in _MOVES or name in _LINEAR
    pads_with_nonzero = name is aten.constant_pad_nd and any(args[2:])
    has_complex_option = any(isinstance(value, complex) for value in kwargs.values())
    require(
        is_linear and not pads_with_nonzero and not has_complex_option,
        "TensorRT has no complex numbers, and trtquant cannot compute this op from real and imaginary parts",
    )
    kwargs = pytree.tree_map_only(torch.dtype, torch.dtype.to_real, kwargs)
    is_sum = name in (aten.add, aten.sub, aten.rsub)
    if is_sum and len(args) > 2:  # alpha multiplies both parts, so it must not be split like an operand.
        op, args, kwargs = getattr(torch, name.__name__), args[:2], {"alpha": args[2]}
    if name in (
        aten.cat,
        aten.stack,
        aten.where,
        aten.copy,
        aten.slice_scatter,
    ):  # These accept mixed dtypes.
        first = 1 if name is aten.where else 0  # The condition of where stays a boolean.
        args = (*args[:first], *pytree.tree_map_only(Tensor, lambda x: x.to(out.dtype), args[first:]))
    reals, imaginaries = (
        op(*map_aggregate(args, functools.partial(_part, which=i, is_sum=is_sum)), **kwargs) for i in (0, 1)
    )
    if isinstance(out, Tensor):
        return _joined(out, (reals, imaginaries))
    return [_joined(like, parts) for like, *parts in zip(out, reals, imaginaries, strict=True)]


def _part(argument: Any, which: int, is_sum: bool) -> Any:
    """The real (0) or imaginary (1) part of an argument.

    Indices, masks and axes are passed unchanged for both parts. A sum has none of those, so each of its
    arguments is split.
    """
    is_tensor = isinstance(argument, Tensor)
    if not is_sum and not (is_tensor and (argument.is_complex() or argument.is_floating_point())):
        return argument
    part = _parts(argument)[which]
    return part if part is not None else torch.zeros_like(argument) if is_tensor else 0


def _joined(like: Tensor, parts: Any) -> Tensor:
    real, imaginary = (part.to(like.dtype.to_real()).expand(like.shape) for part in parts)
    return _conversion(aten.complex.default, real, imaginary, dtype=like.dtype)
