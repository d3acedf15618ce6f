"""The dynamic sizes of an exported program's inputs, and the values that an engine may accept for them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import sympy
import torch
from torch import Tensor, nn
from torch._dynamo.source import ConstantSource
from torch.export import ExportedProgram, dynamic_shapes
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from trtquant.backend import ranges
from trtquant.backend.export import Call
from trtquant.backend.symbols import Point, value_at
from trtquant.core.errors import blaming_input
from trtquant.manifest.shape_guards import size_of


class InputSizes:
    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._call = program, Call.of_program(program, None)
        self.leaves: list[Any] = list(self._call.leaves.values())
        """The program's flat arguments, with symbolic shapes."""
        self._sizes: dict[tuple[int, int], Any] = {
            (place, axis): cast(Any, size).node
            for place, leaf in enumerate(self.leaves)
            for axis, size in enumerate(leaf.shape if isinstance(leaf, Tensor) else ())
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        }
        self.shape_env = cast(Any, next((size.shape_env for size in self._sizes.values()), None))
        symbols = sorted({s for size in self._sizes.values() for s in size.expr.free_symbols}, key=str)
        self.example: Point = {symbol: int(self.shape_env.backed_var_to_val[symbol]) for symbol in symbols}

    def ones(self) -> Iterator[Point]:
        """The cases in which a size may be 1: each symbol alone, and then all that are still not excluded."""
        yield from ({symbol: 1} for symbol in self._may_be_one())
        if len(rest := self._may_be_one()) > 1:
            yield dict.fromkeys(rest, 1)

    def exclude(self, part: Point, *, is_declared: bool = False) -> None:
        """Adds a guard that these symbols do not all have these values at once."""
        guard = sympy.Or(*(sympy.Ne(symbol, value) for symbol, value in part.items()))
        ranges.added_guards(self.shape_env).setdefault(guard, is_declared)

    def keep_least_of_hints(self, module: nn.Module, shapes: Any) -> None:
        """Enforces the ``min`` that the user gave to ``Dim.DYNAMIC`` or ``Dim.AUTO``.

        Export records a minimum of 2 for these whatever ``min`` was, so its ranges do not say whether a size
        of 1 is allowed.
        """

        def keep(path: object, x: object, axes: Any) -> None:
            if isinstance(x, Tensor):
                for axis, dim in axes.items() if isinstance(axes, dict) else enumerate(axes or ()):
                    if isinstance(size := x.shape[axis], torch.SymInt):
                        self._keep_least(size.node.expr, getattr(dim, "min", None) or 0)

        if shapes:
            named: Any = dynamic_shapes._combine_args(module, self._call.args, self._call.kwargs)
            inputs = named if isinstance(shapes, dict) else type(shapes)(named.values())
            dynamic_shapes._tree_map_with_path(keep, inputs, shapes)

    def restore_declared(self) -> None:
        """Enforces the minimum of each named ``Dim``, and restores the guards of a loaded program.

        A loaded program does not record which of its sizes had a named ``Dim``, so all of them are treated as
        named.
        """
        sources = {
            key: self.shape_env.var_to_sources.get(size._expr, ()) for key, size in self._sizes.items()
        }
        is_loaded = all(isinstance(one, ConstantSource) for some in sources.values() for one in some)
        for key, size in self._sizes.items():
            is_named = any(one.name in self.shape_env.source_name_to_debug_name for one in sources[key])
            if (is_loaded or is_named) and size.expr in self._program.range_constraints:
                self._keep_least(size.expr, self._program.range_constraints[size.expr].lower)
        if is_loaded:
            with blaming_input("the program's shape guards cannot be read", "Export it again."):
                for code in self._program._guards_code:
                    # ExportedProgram.module() evaluates them the same way. Calling bool() records the guard.
                    bool(eval(code, SYMPY_INTERP | {"L": self._by_source()}))

    def relations(self, *, with_equal: bool) -> Iterator[Any]:
        """A guard for each axis whose size is computed from other axes.

        With ``with_equal``, also for each axis that simply equals an earlier one.
        """
        seen = set()
        for key, size in self._sizes.items():
            if with_equal if size.expr in seen else not size.expr.is_Symbol:
                yield sympy.Eq(_axis(key), size.expr)
            seen.add(size.expr)

    def as_text(self, guards: Iterable[Any], names: Mapping[int, str]) -> list[str]:
        """The guards as Python expressions of the inputs' shapes. ``names`` is keyed by input position."""
        axes = {key: sympy.Symbol(size_of(names[key[0]], key[1]), integer=True) for key in self._sizes}
        meanings: dict[Any, Any] = {}
        for key, size in sorted(self._sizes.items(), key=lambda item: not item[1].expr.is_Symbol):
            offset, term = size.expr.as_coeff_Add()
            factor, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol:
                meanings.setdefault(symbol, FloorDiv(axes[key] - offset, factor))
        meanings |= {_axis(key): axis for key, axis in axes.items()}
        claims = (guard.xreplace(meanings) for guard in guards)
        return list(dict.fromkeys(PythonPrinter().doprint(c) for c in claims if c is not sympy.true))

    def _may_be_one(self) -> list[Any]:
        return [symbol for symbol in self.example if ranges.symbol_range(self.shape_env, symbol).lower <= 1]

    def _keep_least(self, size: Any, least: int) -> None:
        one = dict.fromkeys(size.free_symbols, 1)
        if len(one) == 1 and one.keys() <= set(self._may_be_one()) and value_at(size, one) < least:
            self.exclude(one, is_declared=True)

    def _by_source(self) -> dict[str, Any]:
        """The arguments, under every name that export's guards may use for them."""
        call = self._call
        found: dict[str, Any] = {"args": call.args, "kwargs": call.kwargs, "flat_args": self.leaves}
        for name, value in zip(call.parameters, call.args, strict=True):
            stem, _, place = name.rpartition("_")
            if place.isdigit() and isinstance(found.setdefault(stem, {}), dict):
                found[stem][int(place)] = value
        return found | dict(zip(call.parameters, call.args, strict=True)) | call.kwargs


def _axis(key: tuple[int, int]) -> Any:
    return sympy.Symbol(str(key), integer=True)
