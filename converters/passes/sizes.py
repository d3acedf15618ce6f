"""Adds the graph nodes that compute dynamic sizes.

Each size is computed once, from the shapes of the inputs, with integer arithmetic only. If each size were
read from the tensor before it, the builder's time would grow faster than the model's depth.
"""

import functools
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv

from trtquant.backend.symbols import Space, value_at
from trtquant.converters.passes.rules.registry import Unsupported, aten

_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
_ROUNDINGS = ("TruncToInt", "FloorToInt", "CeilToInt", "RoundToInt", "floor", "ceiling")


class Sizes:
    def __init__(self, shape_env: Any, add: Callable[[Any, tuple[Any, ...], Any], Node]) -> None:
        """``add`` creates a graph node from an op, its arguments and its fake value."""
        self._shape_env, self._add = shape_env, add
        self._axes: dict[Any, tuple[Node, int]] = {}
        self._made: dict[Any, Node | int] = {}

    def learn(self, node: Node) -> None:
        """Records the dynamic axes of an input, or of a result whose size depends on the data."""
        value = node.meta.get("val")
        for axis, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if isinstance(size, torch.SymInt):
                self._axes.setdefault(size.node.expr, (node, axis))

    def fix(self, symbol: Any, value: int) -> None:
        self._made[symbol] = value

    def of(self, expression: Any) -> Node | int:
        if not expression.free_symbols:
            return int(expression)
        if expression not in self._made:
            self._made[expression] = self._computed(expression)
        return self._made[expression]

    def _computed(self, expression: Any) -> Node | int:
        name = type(expression).__name__
        if expression in self._axes:
            return self._node(aten.sym_size.int, self._axes[expression], expression)
        if expression.is_Symbol:
            return self._solved(expression)
        if name in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
            base, power = expression.args
            return self._apply(operator.mul, base, base ** (power - 1), expression)
        if name in _ROUNDINGS:
            return self.of(self._exact(expression))
        if name not in _OPERATORS or not expression.is_integer:
            raise Unsupported(f"TensorRT cannot compute the size {expression}")
        first, *rest = expression.args
        second = expression.func(*rest) if len(rest) > 1 else rest[0]
        return self._apply(_OPERATORS[name], first, second, expression)

    def _apply(self, op: Any, a: Any, b: Any, expression: Any) -> Node | int:
        operands = self.of(a), self.of(b)
        is_known = all(isinstance(operand, int) for operand in operands)
        return op(*operands) if is_known else self._node(op, operands, expression)

    def _node(self, op: Any, args: tuple[Any, ...], expression: Any) -> Node:
        return self._add(op, args, self._shape_env.create_symintnode(expression, hint=None))

    def _solved(self, symbol: Any) -> Node | int:
        """Computes a symbol from an axis whose size was declared as ``factor * symbol + offset``."""
        for size in self._axes:
            factor, offset = size.coeff(symbol), size.subs(symbol, 0)
            if size.free_symbols == {symbol} and factor.is_Integer and size == factor * symbol + offset:
                value = self.of(size)
                if offset:
                    value = self._node(operator.add, (value, -int(offset)), factor * symbol)
                return value if factor == 1 else self._node(operator.floordiv, (value, int(factor)), symbol)
        raise Unsupported(
            "one of its sizes is read from a tensor's values, as by item(). Take it from a shape"
        )

    def _exact(self, rounding: Any) -> Any:
        """Rewrites a rounded float in integer arithmetic, such as ``int(size * 1.5)`` as ``3 * size // 2``.

        The two expressions must agree over the whole range of the size.
        """
        top, bottom = sympy.fraction(sympy.together(_rational(rounding.args[0])))
        name = type(rounding).__name__
        if name == "RoundToInt":  # Python rounds a tie to the even number.
            half_up = FloorDiv(2 * top + bottom, 2 * bottom)
            half_up_is_even = FloorDiv(2 * top + 3 * bottom, 2 * bottom) % 2
            candidates = [half_up, FloorDiv(2 * top + bottom - 1 + half_up_is_even, 2 * bottom)]
        else:
            candidates = [FloorDiv(top + bottom - 1 if name in ("CeilToInt", "ceiling") else top, bottom)]
        space = Space.exported(self._shape_env, rounding.free_symbols)
        for candidate in candidates:
            if space.always(lambda at, ours=candidate: value_at(ours, at) == value_at(rounding, at)):
                return candidate
        raise Unsupported(f"the size {rounding} depends on how a float rounds. Compute it with integers")


def _rational(expression: Any) -> Any:
    name = type(expression).__name__
    if expression.is_Float:
        return sympy.Rational(*Fraction(float(expression)).limit_denominator(10_000).as_integer_ratio())
    if expression.is_integer:
        return expression
    parts = [_rational(part) for part in expression.args]
    if name in ("FloatTrueDiv", "IntTrueDiv"):
        return parts[0] / parts[1]
    if name in ("ToFloat", "Add", "Mul"):
        return functools.reduce(operator.mul if name == "Mul" else operator.add, parts)
    raise Unsupported(f"TensorRT cannot compute a size from {expression}")
