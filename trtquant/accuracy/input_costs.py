"""Measures in the reference what the rounding of ``quantize_inputs`` costs each layer.

One large value coarsens the steps of a whole row or block, so the cost cannot be told from the format alone.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trtquant.accuracy import libraries
from trtquant.accuracy.error_sums import ErrorSums
from trtquant.formats.activation import UNCALIBRATED
from trtquant.manifest.report import LayerReport


class InputCosts:
    """Layers go by their paths in the reference. Only one that is called as a linear layer gets a cost."""

    def __init__(self, rows: Iterable[LayerReport], modules: Mapping[str, nn.Module]) -> None:
        self._formats = {
            _path(row): UNCALIBRATED[str(row.input_format)]
            for row in rows
            if row.input_added and hasattr(modules.get(_path(row)), "in_features")
        }
        self._costs: dict[str, float] = {}

    def measure(self, path: str, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Repeats a call of the reference's layer without its hooks, with its input rounded and as it is."""
        if path not in self._formats or not args:
            return
        results = [module.forward(*given, **kwargs) for given in (self._rounded(path, args), args)]
        if isinstance(results[0], Tensor):
            with libraries.paused():
                (sums := ErrorSums()).add(*map(libraries.plain, results))
            self._costs[path] = max(self._costs.get(path, 0.0), sums.figures().relative_l2 or 0.0)

    def as_in_the_engine(self, path: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._rounded(path, args) if path in self._costs and args else args

    def of(self, rows: Iterable[LayerReport]) -> float:
        """The relative error that these layers' measured costs add up to."""
        return math.hypot(*(self._costs.get(_path(row), 0.0) for row in rows))

    def unmeasured(self, rows: Iterable[LayerReport]) -> list[LayerReport]:
        """The rows, with ``input_added`` only on those whose limits must allow for a typical cost."""
        return [dataclasses.replace(r, input_added=False) if _path(r) in self._costs else r for r in rows]

    def _rounded(self, path: str, args: Sequence[Any]) -> tuple[Any, ...]:
        with libraries.paused():
            return self._formats[path].apply(libraries.plain(args[0])), *args[1:]


def _path(row: LayerReport) -> str:
    return "" if row.name == "model" else row.name
