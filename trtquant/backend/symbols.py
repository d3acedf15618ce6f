"""Tests claims about a graph's dynamic sizes over all the values that those sizes can take.

It also keeps a pass from adding a shape guard that holds for only part of that range.
"""

import functools
import itertools
import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._sympy import interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
Point = dict[Any, int]
"""A value for each symbol."""
_SAMPLES, _UNBOUNDED_REACH, _TRIES = 1024, 4096, 256


class NewGuard(Exception):
    """A pass took a branch that is correct for the example inputs, but not for every size in the range."""


class _InPython(PythonReferenceAnalysis):
    @staticmethod
    def trunc_to_int(x: float, dtype: object) -> int:
        return int(x)


def value_at(expression: Any, point: Mapping[Any, int]) -> Any:
    """Evaluates with Python's own arithmetic, which rounds floats as the model's code does."""
    symbols = _symbols_of(expression)
    return _value(expression, symbols, *(point[symbol] for symbol in symbols))


@functools.lru_cache(maxsize=4096)
def _symbols_of(expression: Any) -> tuple[Any, ...]:
    return tuple(expression.free_symbols)


@functools.lru_cache(maxsize=1 << 15, typed=True)
def _value(expression: Any, symbols: tuple[Any, ...], *values: int) -> Any:
    """The result is cached, because each claim is tried at the same seeded points, under the same guards."""
    return evaluated(expression, dict(zip(symbols, values, strict=True)))


def evaluated(expression: Any, point: Mapping[Any, Any]) -> Any:
    """Like ``value_at``, but the values may also be symbolic."""
    was_disabled, interp.log.disabled = interp.log.disabled, True  # It would log each division by zero.
    try:
        return interp.sympy_interp(_InPython, dict(point), expression)
    finally:
        interp.log.disabled = was_disabled


def exported_guards(shape_env: Any, symbols: Collection[Any]) -> Iterator[tuple[Any, Any]]:
    """Export's guards that involve only these symbols, each with export's record of it."""
    for record in itertools.chain(shape_env.guards, *shape_env.deferred_runtime_asserts.values()):
        guard = shape_env.replace(record.expr)
        if guard.free_symbols and guard.free_symbols.issubset(symbols):
            yield guard, record


class Space:
    """The combinations of values that some symbols can take, within their ranges and under some guards."""

    def __init__(self, bounds: Mapping[Any, Any], guards: Collection[Any] = ()) -> None:
        self._symbols = sorted(bounds, key=str)
        self._ranges, self._guards = [_values_in(bounds[symbol]) for symbol in self._symbols], list(guards)
        self.is_small = all(bounds[symbol].upper.is_Integer for symbol in bounds) and not self._is_sampled
        """Whether ``counterexample`` tries every value."""

    @classmethod
    def exported(cls, shape_env: Any, symbols: Collection[Any]) -> "Space":
        """The values that export's ranges and guards allow."""
        bounds = {symbol: shape_env.var_to_range[symbol] for symbol in symbols}
        return cls(bounds, {guard for guard, _ in exported_guards(shape_env, symbols)})

    def always(self, claim: Any) -> bool:
        return self.counterexample(claim) is None

    def counterexample(self, claim: Any) -> Point | None:
        """An allowed point at which the claim is false, or None.

        For a single symbol with a short range, it tries every value. Otherwise it tries the corners and a
        seeded random selection.
        """
        rows: Any = itertools.product(*self._ranges)
        if self._is_sampled:
            pick = random.Random(0).choice
            corners = itertools.product(*({*values[:3], *values[-2:]} for values in self._ranges))
            sample = ([*map(pick, self._ranges)] for _ in range(_SAMPLES))
            rows = itertools.chain(itertools.islice(corners, _SAMPLES), sample)
        return next((p for p in map(self._point, rows) if not holds(claim, p) and self.allows(p)), None)

    def ends(self, *, greatest: bool) -> Iterator[Point]:
        """The allowed points near the minimum or the maximum, starting with the corner itself."""
        ranges, pick = (
            [values[::-1] if greatest else values for values in self._ranges],
            random.Random(0).choice,
        )
        steps = ([values[min(step, len(values) - 1)] for values in ranges] for step in range(_TRIES))
        guesses = ([pick(values[:_TRIES]) for values in ranges] for _ in range(_TRIES))
        return filter(self.allows, map(self._point, itertools.chain(steps, guesses)))

    @property
    def _is_sampled(self) -> bool:
        return len(self._ranges) > 1 or any(len(values) > 16 * _SAMPLES for values in self._ranges)

    def ignore_caps(self) -> None:
        """Drops the guards that cut a range short, and keeps those that only leave gaps in it.

        Export adds such a guard when it makes a size static by mistake, such as a number of chunks. It leaves
        the declared range unchanged, so the engine would accept sizes that its graph was not traced for.
        """
        for symbol, values in zip(self._symbols, self._ranges, strict=True):
            beyond = [{symbol: value} for value in range(values[-1], values[-1] + _TRIES + 1)]
            self._guards = [
                g
                for g in self._guards
                if g.free_symbols != {symbol} or any(holds(g, point) for point in beyond)
            ]

    def _point(self, row: Any) -> Point:
        return dict(zip(self._symbols, row, strict=True))

    def allows(self, point: Point) -> bool:
        return all(holds(guard, point) for guard in self._guards)


def holds(claim: Any, point: Point) -> bool:
    """``claim`` is a sympy guard, or a function of the point."""
    try:
        return bool(value_at(claim, point) if isinstance(claim, sympy.Basic) else claim(point))
    except ZeroDivisionError:  # The claim is meant only for points at which another guard rules out the zero.
        return False


def _values_in(bounds: Any) -> range:
    least = int(bounds.lower) if bounds.lower.is_Integer else 0
    return range(least, (int(bounds.upper) if bounds.upper.is_Integer else least + _UNBOUNDED_REACH) + 1)


@contextmanager
def without_new_guards(shape_env: Any) -> Iterator[None]:
    """Raises NewGuard when code in the block branches on a condition that varies within a size's range.

    The condition that two sizes differ is allowed, because code that tests it then takes its general path.
    """

    def check(expression: Any, answer: Any) -> None:
        if answer in (sympy.true, sympy.false):
            claim = expression if answer else sympy.Not(expression)
        else:
            claim = sympy.Eq(expression, answer)
        if not isinstance(claim, sympy.Ne) and not Space.exported(shape_env, claim.free_symbols).always(
            claim
        ):
            raise NewGuard(claim)

    if shape_env is None:
        yield
    else:
        with shape_env.suppress_guards(), patch.object(shape_env, "_check_frozen", check):
            yield


def symbols_in(nodes: Iterable[Node]) -> set[Any]:
    """The size symbols in the nodes' values, which may be tensors, numbers or tuples of them."""
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    sizes = (size for value in values for size in getattr(value, "shape", [value]))
    return {symbol for size in sizes if isinstance(size, NUMBERS) for symbol in size.node.expr.free_symbols}
