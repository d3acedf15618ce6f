"""Evaluates shape guards: conditions on the inputs' sizes, such as ``x.shape[0] % 4 == 0``.

A guard is written in Python syntax. It may come from a file, so it is interpreted here and never passed to
``eval``.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trtquant.core.errors import InputError

Shapes = Mapping[str, Sequence[int]]
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (min, max, abs, round, float)},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log2")},
    "torch.sym_float": float,
    "torch._sym_sqrt": math.sqrt,
}


def size_of(name: str, axis: int) -> str:
    return f"{name}.shape[{axis}]"


def sizes_in(guard: str) -> list[tuple[str, int]]:
    """The sizes that the guard mentions, as pairs of an input's name and an axis."""
    return [(name, int(axis)) for name, axis in re.findall(r"(\w+)\.shape\[(\d+)\]", guard)]


def holds(guard: str, shapes: Shapes) -> bool:
    """Raises ValueError if the text is not a valid guard on these inputs."""
    try:
        return bool(_value(_parsed(guard), shapes))
    except ZeroDivisionError:  # The guard assumes sizes that pass an earlier guard.
        return False
    except (SyntaxError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{guard!r} is not a condition on the inputs' sizes") from error


def require(guards: Iterable[str], shapes: Shapes) -> None:
    for guard in guards:
        if not holds(guard, shapes):
            sizes = {size_of(name, axis): shapes[name][axis] for name, axis in sizes_in(guard)}
            raise InputError(
                f"the model was exported for sizes at which {guard}, but here "
                f"{' and '.join(f'{size} is {n}' for size, n in sizes.items())}. At other sizes the model "
                "may compute something else. Pad or crop the input, or build another engine with example "
                "inputs of this size."
            )


@functools.cache
def _parsed(guard: str) -> ast.expr:
    return ast.parse(guard, mode="eval").body


def _value(node: ast.expr, shapes: Shapes) -> Any:
    value = functools.partial(_value, shapes=shapes)
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int() as axis)):
            return shapes[name][axis]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](value(operand))
        case ast.BoolOp(op, operands):
            return (all if isinstance(op, ast.And) else any)(map(value, operands))
        case ast.IfExp(test, body, otherwise):
            return value(body if value(test) else otherwise)
        case ast.Call(function, arguments, []):
            return _FUNCTIONS[ast.unparse(function)](*map(value, arguments))
    raise SyntaxError
