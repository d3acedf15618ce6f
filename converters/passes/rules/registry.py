"""What a rule is, and what rules are written with.

A rule is a function of ``out``, which has the shape and type that PyTorch gives the result, and then of all
the op's arguments in the order of its schema. It computes the result with ordinary PyTorch calls, each of
which is rewritten in turn, or with ``emit``. It returns NotImplemented to use PyTorch's decomposition.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtquant.backend.ranges import size_range

Size: TypeAlias = Any
"""An int, or a ``torch.SymInt`` for a dynamic size."""
Rule = TypeVar("Rule", bound=Callable[..., Any])

aten = torch.ops.aten
prims = torch.ops.prims
RULES: dict[object, Callable[..., Any]] = {}
RECORDER: ContextVar[Any] = ContextVar("recorder")
HALVES = (torch.float16, torch.bfloat16)
PAIR_LIMIT = 1 << 28
"""The most values in the table of a rule that compares each place with each other."""


class Unsupported(Exception):
    """This call has no form that TensorRT computes as PyTorch does. The message says why."""


def rule(*ops: object) -> Callable[[Rule], Rule]:
    """An op is one overload, or all the overloads of a name."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def emit(op: object, *args: Any, shape: Sequence[Size], dtype: torch.dtype, **kwargs: Any) -> Tensor:
    """Puts a call into the graph as it is. Its converter must be right for these very arguments."""
    result: Tensor = RECORDER.get().emit(op, args, kwargs, shape, dtype)
    return result


def emit_like(like: Tensor, op: object, *args: Any, **kwargs: Any) -> Tensor:
    return emit(op, *args, shape=like.shape, dtype=like.dtype, **kwargs)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def same(a: Size, b: Size) -> bool:
    """At every shape. A plain comparison would answer for the example shape."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def wide(x: Tensor) -> Tensor:
    """PyTorch computes in float32 inside an op on 16-bit floats."""
    return x.float() if x.dtype in HALVES else x


def places(size: Size, axis: int = -1, rank: int = 1) -> Tensor:
    """0, 1, 2 and so on, along one axis."""
    return torch.arange(size).reshape([size if i == axis % rank else 1 for i in range(rank)])


def axes_of(x: Tensor, dims: int | Iterable[int] | None) -> list[int]:
    """None, or no axis at all, stands for every axis."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(x.ndim))
    return sorted({dim % x.ndim for dim in dims}) if x.ndim else []


def is_over_limit(*sizes: Size) -> bool:
    """At their greatest. A size with no bound counts as its example."""
    return math.prod(max(size_range(size)) for size in sizes) > PAIR_LIMIT


def check_pairs(*sizes: Size) -> None:
    require(
        not is_over_limit(*sizes),
        "TensorRT has no layer for it, and its other form would take over 2**28 values",
    )
