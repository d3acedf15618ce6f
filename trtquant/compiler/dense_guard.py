"""Fails a build in which TensorRT has constant-folded packed weights, and so stored them as floats."""

import functools
import math
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from trtquant.backend import builder
from trtquant.backend.builder_log import BuilderLog
from trtquant.backend.definition import Definition
from trtquant.backend.operands import operand_of
from trtquant.backend.torch_trt import IS_RTX, VERSION
from trtquant.converters.graph import packed_nodes
from trtquant.core.errors import BuildError
from trtquant.core.wording import size, some
from trtquant.ops import library as ops
from trtquant.ops.planning import layer_tag
from trtquant.ops.spec import read_spec

_ALLOWANCE = 8 << 10
"""Bytes that all folded layers together may add. The builder always folds the smallest constants."""
_SLACK = 2 << 20
"""Bytes allowed for the builder's padding."""
_WAY_OUT = "Leave those layers unquantized, and report this as a bug in trtquant."
_BY_TOTAL = (
    "TensorRT's log does not list the constants of {}, so for those only the weights' total size was checked."
)


@dataclass(frozen=True)
class _Weight:
    count: int
    nbytes: int


class DenseGuard:
    """Records the sizes of a network's packed weights, and compares them with the builder's log.

    A weight that is an input is left out, since the builder never sees its values.
    """

    def __init__(self, definition: Definition) -> None:
        self._given = definition.constant_bytes
        self._weights: dict[str, _Weight] = {}
        for node in definition.interpreter.module.graph.nodes:
            if node.target in (ops.LINEAR, ops.DEQUANTIZE) and not any(map(operand_of, packed_nodes(node))):
                spec, parts = read_spec(node.args[-1]), packed_nodes(node)
                self._weights[spec.name] = _Weight(math.prod(spec.weight.shape), _nbytes(parts))

    def check(self, log: BuilderLog) -> tuple[str, ...]:
        """Raises a BuildError if weights grew. Otherwise returns notes for the report."""
        if not self._weights:
            return ()
        if lack := self._missing(log):
            raise BuildError(
                f"the log of TensorRT {VERSION} has no {lack}, so trtquant cannot tell whether the weights "
                "stayed packed. Install the version that trtquant doctor asks for, and create no TensorRT "
                "logger ahead of Torch-TensorRT's."
            )
        self._check_layers(log)
        unseen = [] if IS_RTX else [name for name in self._weights if not _lists_constants(log, name)]
        self._check_total(log.totals["Weights"], is_only_check=bool(unseen))
        return (_BY_TOTAL.format(some(unseen)),) if unseen else ()

    def _missing(self, log: BuilderLog) -> str | None:
        if "Weights" not in log.totals:
            return "size of the weights"
        tagged = (kernel for name in self._weights for kernel in log.tagged(layer_tag(name)))
        if IS_RTX and not any(kernel.lists_constants and kernel.constants for kernel in tagged):
            return "list of each layer's kernels and their constants"
        return None

    def _check_layers(self, log: BuilderLog) -> None:
        sizes = {
            name: log.dense_bytes(layer_tag(name), weight.count) for name, weight in self._weights.items()
        }
        dense = [name for name in sizes if sizes[name] > self._weights[name].nbytes]
        before, after = sum(self._weights[name].nbytes for name in dense), sum(map(sizes.__getitem__, dense))
        if after - before > _ALLOWANCE:
            raise BuildError(
                f"{some(dense)}: TensorRT decoded the packed weights while building, and grew {size(before)} "
                f"of weights to {size(after)}. {_WAY_OUT}"
            )

    def _check_total(self, built: int, *, is_only_check: bool) -> None:
        """Compares the total size, which dequantizing would at least double for the packed weights.

        Where this is the only check, the limit is tighter, so that the model's float weights cannot hide the
        growth.
        """
        packed = sum(weight.nbytes for weight in self._weights.values())
        growth = (packed + self._given / 10 if is_only_check else self._given) / 2
        if built > self._given + growth + _SLACK:
            raise BuildError(
                f"TensorRT grew {size(self._given)} of weights to {size(built)}, so it has decoded some of "
                f"{some(list(self._weights))} while building. {_WAY_OUT}"
            )


def guarding_stock_builds() -> AbstractContextManager[None]:
    """Guards each engine that ``torch_tensorrt.compile`` builds. With no report, notes become warnings."""

    def warn(guard: DenseGuard, log: BuilderLog) -> None:
        for note in guard.check(log):
            warnings.warn(note, stacklevel=1)

    return builder.watching_stock_builds(lambda definition: functools.partial(warn, DenseGuard(definition)))


def _lists_constants(log: BuilderLog, name: str) -> bool:
    kernels = log.tagged(layer_tag(name))
    return any(k.constants for k in kernels) and all(k.lists_constants for k in kernels)


def _nbytes(parts: Any) -> int:
    values = (part.meta["val"] for part in parts)
    return sum(value.numel() * value.element_size() for value in values)
