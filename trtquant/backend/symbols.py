"""The values that a graph's dynamic sizes can take together, and the guards that a pass may add on them."""

import itertools
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

Point = dict[Any, int]
"""A value for each symbol."""
_SAMPLES, _REACH = 2048, 4096


class NewGuard(Exception):
    """A pass took a branch that is right at the example shape, and not at every other."""


def value_at(expression: Any, point: Mapping[Any, int]) -> Any:
    """With Python's own arithmetic, which rounds floats as the model's code does."""
    return sympy_interp(PythonReferenceAnalysis, dict(point), expression)


def span(shape_env: Any, symbol: Any) -> range:
    """What export assumed of it. One with no upper bound gets some thousands of values."""
    bounds = shape_env.var_to_range[symbol]
    least = int(bounds.lower) if bounds.lower.is_Integer else 0
    return range(least, (int(bounds.upper) if bounds.upper.is_Integer else least + _REACH) + 1)


def points(shape_env: Any, symbols: Any) -> Iterator[Point]:
    """All of them if they are few, and otherwise the corners and a seeded sample."""
    symbols = sorted(symbols, key=str)
    spans = [span(shape_env, symbol) for symbol in symbols]
    values: Any = itertools.product(*spans)
    if len(spans) > 1 or any(len(one) > 8 * _SAMPLES for one in spans):
        pick = random.Random(0).choice
        ends = itertools.product(*({*one[:3], *one[-2:]} for one in spans))
        values = [*itertools.islice(ends, _SAMPLES), *([*map(pick, spans)] for _ in range(_SAMPLES))]
    guards = guards_on(shape_env, symbols)
    for row in values:
        point = dict(zip(symbols, row, strict=True))
        if all(value_at(guard, point) for guard in guards):
            yield point


def guards_on(shape_env: Any, symbols: Any) -> list[Any]:
    """What export found that the model needs of these symbols."""
    checks = [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
    guards = {shape_env.replace(guard) for guard in (*(guard.expr for guard in shape_env.guards), *checks)}
    return [guard for guard in guards if guard.free_symbols and guard.free_symbols <= set(symbols)]


@contextmanager
def without_new_guards(shape_env: Any) -> Iterator[None]:
    """Raises NewGuard at a test of a size whose answer changes within the size's range.

    That two sizes differ is let through, since code that asks then takes its general path.
    """

    def check(expression: Any, answer: Any) -> None:
        claim = (
            expression
            if answer is sympy.true
            else sympy.Not(expression)
            if answer is sympy.false
            else sympy.Eq(expression, answer)
        )
        if not isinstance(claim, sympy.Ne) and not all(
            value_at(claim, point) for point in points(shape_env, claim.free_symbols)
        ):
            raise NewGuard(claim)

    if shape_env is None:
        yield
    else:
        with shape_env.suppress_guards(), patch.object(shape_env, "_check_frozen", check):
            yield
