"""Fails a build in which TensorRT has decoded packed weights, and stored them dense."""

import json
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trtquant import ops
from trtquant.backend import builder
from trtquant.backend.builder_log import BuilderLog
from trtquant.backend.definition import Definition
from trtquant.backend.torch_trt import IS_RTX, VERSION
from trtquant.errors import BuildError
from trtquant.planning import layer_tag
from trtquant.report import size, some

_ALLOWANCE = 8 << 10
"""What all dense layers together may add. The builder folds the smallest constants whatever their form."""
_SLACK = 2 << 20
"""For the builder's padding."""
_WAY_OUT = "Leave those layers unquantized, and report this as a fault in trtquant."
_BY_TOTAL = (
    "Standard TensorRT does not list a kernel's constants, so only the weights' total size was checked."
)


@dataclass(frozen=True)
class _Weight:
    count: int
    nbytes: int


class DenseGuard:
    """Takes note of what a network was given, for ``check`` once it is built."""

    def __init__(self, definition: Definition) -> None:
        self._given = definition.constant_bytes
        self._weights: dict[str, _Weight] = {}
        for node in definition.interpreter.module.graph.nodes:
            if node.target in (ops.LINEAR, ops.DEQUANTIZE):
                spec, parts = json.loads(node.args[-1]), node.args[1 if node.target is ops.LINEAR else 0]
                self._weights[spec["name"]] = _Weight(math.prod(spec["weight"]["shape"]), _nbytes(parts))

    def check(self, log: BuilderLog) -> tuple[str, ...]:
        """Returns notes for the report."""
        if not self._weights:
            return ()
        if lack := self._missing(log):
            raise BuildError(
                f"the log of TensorRT {VERSION} has no {lack}, so trtquant cannot tell whether the weights "
                "stayed packed. Install the version that trtquant doctor asks for, and create no TensorRT "
                "logger ahead of Torch-TensorRT's."
            )
        if log.kernels is not None:
            self._check_layers(log)
        self._check_total(log.totals["Weights"], is_only_check=log.kernels is None)
        return (_BY_TOTAL,) if log.kernels is None else ()

    def _missing(self, log: BuilderLog) -> str | None:
        if "Weights" not in log.totals:
            return "size of the weights"
        tagged = (
            k for k in log.kernels or () if any(layer_tag(name) in k.metadata for name in self._weights)
        )
        if IS_RTX and not any(kernel.constants for kernel in tagged):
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
        """Decoding even FP8 weights would double them. Dense ones must not hide that where this is all."""
        packed = sum(weight.nbytes for weight in self._weights.values())
        growth = (packed + self._given / 10 if is_only_check else self._given) / 2
        if built > self._given + growth + _SLACK:
            raise BuildError(
                f"TensorRT grew {size(self._given)} of weights to {size(built)}, so it has decoded some of "
                f"{some(list(self._weights))} while building. {_WAY_OUT}"
            )


@contextmanager
def guarding_stock_builds() -> Iterator[None]:
    """The same guard for each engine that ``torch_tensorrt.compile`` builds. There is no report for notes."""

    def check_for(definition: Definition) -> Callable[[BuilderLog], None]:
        guard = DenseGuard(definition)

        def check(log: BuilderLog) -> None:
            for note in guard.check(log):
                warnings.warn(note, stacklevel=1)

        return check

    with builder.watching_stock_builds(check_for):
        yield


def _nbytes(parts: Any) -> int:
    values = (part.meta["val"] for part in parts)
    return sum(value.numel() * value.element_size() for value in values)
