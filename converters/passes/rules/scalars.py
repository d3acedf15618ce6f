"""Python numbers as tensors, among them those that are computed from dynamic sizes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.symbols import NUMBERS
from trtquant.converters.passes.rules.registry import RECORDER, Unsupported, aten, emit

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
    # By way of float64, since PyTorch's factories refuse a number that the type rounds to infinity.
    fits = dtype.is_floating_point and (abs(value) <= torch.finfo(dtype).max or not math.isfinite(value))
    return torch.scalar_tensor(value, dtype=dtype if fits else torch.float64).to(dtype)


def _computed(expression: Any) -> Tensor:
    if not expression.free_symbols:
        return as_tensor(
            *((int(expression), torch.int64) if expression.is_integer else (float(expression), torch.float32))
        )
    recorder = RECORDER.get()
    item: Tensor | None = recorder.item(expression)
    if item is not None:
        return item
    if expression.is_integer and not any(map(recorder.is_item, expression.free_symbols)):
        return emit(aten.scalar_tensor.default, expression, shape=(), dtype=torch.int64)
    if (name := type(expression).__name__) not in _FUNCTIONS:
        raise Unsupported(f"TensorRT cannot compute the number {expression}")
    result: Tensor = _FUNCTIONS[name](*map(_computed, expression.args))
    return result
