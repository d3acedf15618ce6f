"""Converts a rule's operands: tensors to the dtype to compute in, and Python numbers to tensors.

A Python number may be a symbolic expression of dynamic sizes, or may have been read with ``item()``.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.symbols import NUMBERS
from trtquant.converters.passes.rules.registry import RECORDER, Unsupported, aten, emit

HALVES = (torch.float16, torch.bfloat16)
# The PyTorch function for each kind of sympy expression, by its class name.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: functools.reduce(torch.add, terms),
    "Mul": lambda *terms: functools.reduce(torch.mul, terms),
    "Max": lambda *terms: functools.reduce(torch.maximum, terms),
    "Min": lambda *terms: functools.reduce(torch.minimum, terms),
    "ToFloat": Tensor.float,
    "FloorToInt": lambda x: x.floor().long(),
    "CeilToInt": lambda x: x.ceil().long(),
    "RoundToInt": lambda x: x.round().long(),
    "TruncToInt": Tensor.long,
    "TruncToFloat": torch.trunc,
    "FloorDiv": torch.floor_divide,
    **dict.fromkeys(("Mod", "PythonMod"), torch.remainder),
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), torch.div),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), torch.pow),
    **{
        f"OpaqueUnaryFn_{name}": getattr(torch, name) for name in ("sqrt", "exp", "log", "log2", "sin", "cos")
    },
    "Abs": torch.abs,
    "Equality": torch.eq,
    "Unequality": torch.ne,
    "StrictLessThan": torch.lt,
    "LessThan": torch.le,
    "StrictGreaterThan": torch.gt,
    "GreaterThan": torch.ge,
}


def wide(x: Tensor) -> Tensor:
    """Casts 16-bit floats to float32, in which PyTorch computes inside an op."""
    return x.float() if x.dtype in HALVES else x


def bool_as_int(x: Tensor) -> Tensor:
    return x.int() if x.dtype == torch.bool else x


def largest_value(x: Tensor) -> float:
    return math.inf if x.is_floating_point() else torch.iinfo(x.dtype).max


def python_type(number: Any) -> type:
    kinds: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds.get(type(number), type(number))


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else value.to(dtype)
    if isinstance(value, NUMBERS):
        return _computed(value.node.expr).to(dtype)
    if dtype.is_complex:
        return torch.scalar_tensor(value, dtype=dtype)
    if isinstance(value, int) and not dtype.is_floating_point:
        return torch.scalar_tensor(value, dtype=torch.int64).to(dtype)
    # PyTorch's factories refuse a number that overflows the dtype, so such a number starts as a float64.
    fits = dtype.is_floating_point and (abs(value) <= torch.finfo(dtype).max or not math.isfinite(value))
    return torch.scalar_tensor(value, dtype=dtype if fits else torch.float64).to(dtype)


def _computed(expression: Any) -> Tensor:
    if not expression.free_symbols:
        if expression.is_integer:
            return as_tensor(int(expression), torch.int64)
        return as_tensor(float(expression), torch.float32)
    items: dict[Any, Tensor] = RECORDER.get().items
    if expression in items:
        return items[expression].reshape(())
    if expression.is_integer and expression.free_symbols.isdisjoint(items):
        return emit(aten.scalar_tensor.default, expression, shape=(), dtype=torch.int64)
    if (name := type(expression).__name__) not in _FUNCTIONS:
        raise Unsupported(f"TensorRT cannot compute the number {expression}")
    result: Tensor = _FUNCTIONS[name](*map(_computed, expression.args))
    return result
