"""The table of rules, and the functions with which a rule emits a layer or refuses a call.

A rule's first parameter, ``out``, is a fake tensor with the shape and dtype that PyTorch gives the result.
The op's arguments follow, all by position, in the order of its schema.

A rule computes the result with ordinary PyTorch calls, each of which is rewritten in turn, or with ``emit``.
It can return NotImplemented to fall back to PyTorch's decomposition.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from trtquant.backend.ranges import size_range

Rule = TypeVar("Rule", bound=Callable[..., Any])

aten = torch.ops.aten
prims = torch.ops.prims
RULES: dict[object, Callable[..., Any]] = {}
RECORDER: ContextVar[Any] = ContextVar("recorder")
PAIR_LIMIT = 1 << 28
"""The size limit of an intermediate tensor in which a rule pairs every position with every other."""


class Unsupported(Exception):
    """The call cannot be rewritten so that TensorRT computes what PyTorch does. The message says why."""


def rule(*ops: object) -> Callable[[Rule], Rule]:
    """Registers a rule. Each op is one overload, such as ``aten.max.dim``, or all overloads of a name."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def emit(op: object, *args: Any, shape: Sequence[Any], dtype: Any = None, **kwargs: Any) -> Tensor:
    """Puts a call into the graph unchanged. The op's converter must be correct for exactly these arguments.

    ``shape`` and ``dtype`` describe the result, whose dtype is by default that of the first argument.
    """
    result: Tensor = RECORDER.get().emit(op, args, kwargs, shape, dtype or args[0].dtype)
    return result


def emit_like(like: Tensor, op: object, *args: Any, **kwargs: Any) -> Tensor:
    return emit(op, *args, shape=like.shape, dtype=like.dtype, **kwargs)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def is_over_limit(*sizes: Any) -> bool:
    """Each dynamic size counts at the top of its range, or at its example value if it has no upper bound."""
    return math.prod(max(size_range(size)) for size in sizes) > PAIR_LIMIT


def check_pairs(*sizes: Any) -> None:
    """Refuses a call whose rule needs an intermediate tensor of these sizes, if that would be too large."""
    reason = "TensorRT has no layer for it, and emulating it would need a tensor of more than 2**28 values"
    require(not is_over_limit(*sizes), reason)
