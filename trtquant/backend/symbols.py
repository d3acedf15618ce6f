"""The values that a graph's dynamic sizes can take together, and the guards that a pass may add on them."""

import itertools
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
Point = dict[Any, int]
"""A value for each symbol."""
_SAMPLES, _UNBOUNDED_REACH, _TRIES = 1024, 4096, 256


class NewGuard(Exception):
    """A pass took a branch that is right at the example shape, and not at every other."""


class _InPython(PythonReferenceAnalysis):
    @staticmethod
    def trunc_to_int(x: float, dtype: object) -> int:
        return int(x)


def value_at(expression: Any, point: Mapping[Any, int]) -> Any:
    """With Python's own arithmetic, which rounds floats as the model's code does."""
    return sympy_interp(_InPython, dict(point), expression)


class Space:
    """The values of some symbols that export allowed: within their ranges, and meeting its guards."""

    def __init__(self, shape_env: Any, symbols: Collection[Any]) -> None:
        self._symbols = sorted(symbols, key=str)
        self._spans = [_span(shape_env.var_to_range[symbol]) for symbol in self._symbols]
        checks = itertools.chain(shape_env.guards, *shape_env.deferred_runtime_asserts.values())
        guards = {shape_env.replace(check.expr) for check in checks}
        self._guards = [g for g in guards if g.free_symbols and g.free_symbols.issubset(symbols)]

    def always(self, claim: Callable[[Point], object]) -> bool:
        """Tries every value of one symbol, and the corners and a seeded sample of several."""
        rows: Any = itertools.product(*self._spans)
        if len(self._spans) > 1 or any(len(span) > 16 * _SAMPLES for span in self._spans):
            pick = random.Random(0).choice
            corners = itertools.product(*({*span[:3], *span[-2:]} for span in self._spans))
            sample = ([*map(pick, self._spans)] for _ in range(_SAMPLES))
            rows = itertools.chain(itertools.islice(corners, _SAMPLES), sample)
        return all(_holds(claim, point) or not self.allows(point) for point in map(self._point, rows))

    def end(self, *, greatest: bool, but: Point) -> Point | None:
        """The least or the greatest point other than ``but``, or one near it."""
        spans, pick = [span[::-1] if greatest else span for span in self._spans], random.Random(0).choice
        steps = ([span[min(step, len(span) - 1)] for span in spans] for step in range(_TRIES))
        guesses = ([pick(span[:_TRIES]) for span in spans] for _ in range(_TRIES))
        points = map(self._point, itertools.chain(steps, guesses))
        return next((point for point in points if point != but and self.allows(point)), None)

    def ignore_caps(self) -> None:
        """Forgets the guards that end a range early, as opposed to those that leave gaps in it.

        Export adds one where it fixes a size by mistake, such as a count of chunks. It leaves the range as
        declared, and so an engine claims sizes that its graph was not traced for.
        """
        for symbol, span in zip(self._symbols, self._spans, strict=True):
            beyond = [{symbol: value} for value in range(span[-1], span[-1] + _TRIES + 1)]
            self._guards = [
                g
                for g in self._guards
                if g.free_symbols != {symbol} or any(_holds(g, point) for point in beyond)
            ]

    def _point(self, row: Any) -> Point:
        return dict(zip(self._symbols, row, strict=True))

    def allows(self, point: Point) -> bool:
        return all(_holds(guard, point) for guard in self._guards)


def _holds(claim: Any, point: Point) -> bool:
    """``claim`` is a guard or a function."""
    try:
        return bool(value_at(claim, point) if isinstance(claim, sympy.Basic) else claim(point))
    except ZeroDivisionError:  # It counts only where another guard holds.
        return False


def _span(bounds: Any) -> range:
    least = int(bounds.lower) if bounds.lower.is_Integer else 0
    return range(least, (int(bounds.upper) if bounds.upper.is_Integer else least + _UNBOUNDED_REACH) + 1)


@contextmanager
def without_new_guards(shape_env: Any) -> Iterator[None]:
    """Raises NewGuard at a test of a size whose answer changes within the size's range.

    That two sizes differ is let through, since code that asks then takes its general path.
    """

    def check(expression: Any, answer: Any) -> None:
        claim = (
            {sympy.true: expression, sympy.false: sympy.Not(expression)}[answer]
            if answer in (sympy.true, sympy.false)
            else sympy.Eq(expression, answer)
        )
        if not isinstance(claim, sympy.Ne) and not Space(shape_env, claim.free_symbols).always(
            lambda point: value_at(claim, point)
        ):
            raise NewGuard(claim)

    if shape_env is None:
        yield
    else:
        with shape_env.suppress_guards(), patch.object(shape_env, "_check_frozen", check):
            yield
