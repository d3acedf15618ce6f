"""Types that TensorRT lacks, carried in types that it has.

A float64 is carried as a float32, a small integer as an int32 that wraps around as it would, and a complex
number as its two parts. Each op converts its arguments and its results, and two conversions in a row cancel
when the steps go into the graph. Ops on constants alone never get here, so they keep their precision.
"""

import functools
import math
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
# These give only values that they were given. They are linear too, so each part of a complex goes alone.
_MOVES = {
    *(
        aten.cat,
        aten.stack,
        aten.index,
        aten.index_select,
        aten.gather,
        aten.embedding,
        aten.clone,
        aten.where,
    ),
    *(aten.reshape, aten._reshape_copy, aten._unsafe_view, aten.repeat, aten.flip, aten.roll, aten.copy),
    *(aten.slice_scatter, aten.select_scatter, aten.index_copy, aten.constant_pad_nd, aten.tril, aten.triu),
}
_COMPARISONS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
_LINEAR = {aten.rsub, aten.add, aten.sub, aten.neg, aten.sum, aten.mean, aten.cumsum, aten.index_put}
Parts = tuple[Any, Any]


def rewritten(op: Any, out: Any, args: Any, kwargs: Any) -> Any:
    """NotImplemented if the call has no carried type, or should be decomposed first."""
    leaves = pytree.tree_leaves((out, args, kwargs))
    types = {leaf.dtype for leaf in leaves if isinstance(leaf, Tensor)}
    if any(dtype.is_complex for dtype in types) or any(isinstance(leaf, complex) for leaf in leaves):
        return _on_parts(op, out, args, kwargs)
    if types.issubset(_NATIVE):
        return NotImplemented
    for dtype in types:
        require(dtype in _NATIVE or dtype in CARRIERS, f"TensorRT cannot compute in {dtype}")
    require(op is not aten.view.dtype, "TensorRT cannot read a tensor's bytes as another type")
    if op.overloadpacket in _COMPARISONS and type(args[1]) is int and not args[0].is_floating_point():
        limits = torch.iinfo(args[0].dtype)  # PyTorch wraps the number around too.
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
        limits = torch.finfo(torch.float32)  # A mask stays finite, and an epsilon stays above zero.
        return math.copysign(min(max(abs(argument), limits.tiny), limits.max), argument)
    return CARRIERS.get(argument, argument) if isinstance(argument, torch.dtype) else argument


def _restored(x: Tensor, dtype: torch.dtype, is_in_range: bool) -> Tensor:
    if dtype not in CARRIERS:
        return x
    x = x.to(CARRIERS[dtype])
    if not dtype.is_floating_point and not is_in_range:
        limits = torch.iinfo(dtype)
        x = (x - limits.min) % (1 << limits.bits) + limits.min
    return _cast(x, dtype)


def _parts(z: Any) -> Parts:
    """The imaginary part of what is real is None."""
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


_COMPLEX: dict[object, Callable[..., Any]] = {
    aten.view_as_complex: lambda x: (x[..., 0], x[..., 1]),
    aten.view_as_real: lambda z: torch.stack(_parts(z), -1),
    aten.complex: lambda real, imaginary: (real, imaginary),
    aten.real: lambda z: _parts(z)[0],
    aten.imag: lambda z: _parts(z)[1],
    aten.polar: _polar,
    aten.exp: lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    aten.abs: lambda z: torch.hypot(*_parts(z)),
    aten.angle: lambda z: torch.atan2(*_parts(z)[::-1]),
    aten.mul: lambda a, b: _bilinear(lambda x, y: x * y, a, b),
    aten.div: _quotient,
    aten.reciprocal: lambda z: _quotient(1, z),
    **dict.fromkeys((aten.matmul, aten.mm, aten.bmm), lambda a, b: _bilinear(torch.matmul, a, b)),
    **dict.fromkeys((aten._conj, aten._conj_physical, aten.conj_physical), _conjugate),
}


def _on_parts(op: Any, out: Any, args: Any, kwargs: Any) -> Any:
    name = op.overloadpacket
    if name in (aten._to_copy, prims.convert_element_type):
        real, imaginary = _parts(args[0])
        if not out.is_complex():
            return (real != 0) | (imaginary != 0) if out.dtype == torch.bool else real
        return _joined(out, (real, torch.zeros_like(real) if imaginary is None else imaginary))
    if name in (aten.zeros, aten.zeros_like, aten.new_zeros):
        return _joined(out, [torch.zeros(out.shape)] * 2)
    if name in (aten.ones, aten.ones_like, aten.new_ones):
        return _joined(out, (torch.ones(out.shape), torch.zeros(out.shape)))
    if name in (aten.full, aten.full_like, aten.new_full):
        return _joined(out, [torch.full(out.shape, part or 0.0) for part in _parts(args[-1])])
    if name is aten.masked_fill:
        return torch.where(args[1], as_tensor(args[2], out.dtype), args[0])
    if name is aten.pow and isinstance(args[1], int) and args[1] > 0:
        return functools.reduce(torch.mul, [args[0]] * args[1])
    if name in _COMPLEX and not kwargs:
        result = _COMPLEX[name](*args)
        return _joined(out, result) if out.is_complex() else result
    is_linear = (op.is_view and op is not aten.view.dtype) or name in _MOVES or name in _LINEAR
    has_other_numbers = (name is aten.constant_pad_nd and any(args[2:])) or any(
        isinstance(value, complex) for value in kwargs.values()
    )
    require(
        is_linear and not has_other_numbers,
        "TensorRT has no complex numbers, and this op has no form for their parts",
    )
    kwargs = {
        key: value.to_real() if isinstance(value, torch.dtype) else value for key, value in kwargs.items()
    }
    numbers = name in (aten.add, aten.sub, aten.rsub)
    if numbers and len(args) > 2:  # The factor is the same for both parts.
        op, args, kwargs = getattr(torch, name.__name__), args[:2], {"alpha": args[2]}
    if name in (aten.cat, aten.stack, aten.where, aten.copy, aten.slice_scatter):  # These take mixed types.
        values = pytree.tree_map_only(Tensor, lambda x: x.to(out.dtype), args[name is aten.where :])
        args = (*args[: name is aten.where], *values)
    reals, imaginaries = (
        op(*map_aggregate(args, functools.partial(_part, which=i, of_numbers=numbers)), **kwargs)
        for i in (0, 1)
    )
    if isinstance(out, Tensor):
        return _joined(out, (reals, imaginaries))
    return [_joined(like, parts) for like, *parts in zip(out, reals, imaginaries, strict=True)]


def _part(argument: Any, which: int, of_numbers: bool) -> Any:
    """Indices, masks and axes are the same for both parts. In a sum, every argument is a value."""
    is_tensor = isinstance(argument, Tensor)
    if not of_numbers and not (is_tensor and (argument.is_complex() or argument.is_floating_point())):
        return argument
    part = _parts(argument)[which]
    return part if part is not None else torch.zeros_like(argument) if is_tensor else 0


def _joined(like: Tensor, parts: Any) -> Tensor:
    real, imaginary = (part.to(like.dtype.to_real()).expand(like.shape) for part in parts)
    return _conversion(aten.complex.default, real, imaginary, dtype=like.dtype)
