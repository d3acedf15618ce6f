"""Finds the op, and its module, that made the builder fail.

Most of the builder's errors name no layer. So this bisects the network: it builds the part up to some op,
until it finds the op whose addition produces the same error.
"""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from trtquant.backend.definition import Definition
from trtquant.core.logs import progress

_SECONDS = 120
"""After this time no further build is started, and the answer is a range of ops."""
_OUTPUT_TYPES = ("FLOAT", "HALF", "BF16", "INT32", "INT64", "BOOL")


@dataclass(frozen=True)
class _Op:
    label: str
    layers: list[Any]


def find(definition: Definition, error: str, first_error: Callable[[], str | None]) -> str:
    """``first_error`` builds the network in its current state, and returns None if the build succeeds."""
    ops = _ops(definition)
    # An error about a fused subgraph names its first and last layers, and neither need be the cause.
    named = [op for op in ops if any(_mentions(error, layer.name) for layer in op.layers)]
    if len(named) == 1:
        return named[0].label
    progress.info("Looking for the op that TensorRT refuses")
    low, high, deadline = 0, len(ops) - 1, time.monotonic() + _SECONDS
    while low < high and time.monotonic() < deadline:
        middle = (low + high) // 2
        results = _results(definition.network, ops[: middle + 1], ops[middle + 1 :])
        with _as_outputs(definition.network, results):
            is_same = bool(results) and _kind(first_error()) == _kind(error)
        low, high = (low, middle) if is_same else (middle + 1, high)
    return ops[low].label if low == high else f"between {ops[low].label} and {ops[high].label}"


def _ops(definition: Definition) -> list[_Op]:
    """Groups the layers by op. Converters put ``module/node`` into a layer's name.

    A layer without such a name belongs to the op before it.
    """
    targets = {node.name: node.target for node in definition.interpreter.module.graph.nodes}
    network, labels = definition.network, [("", "the model")]
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    for layer in layers:
        path, slash, rest = layer.name.rpartition("[")[2].rpartition("/")
        words = re.split(r"(?=\W|_)", rest)
        prefixes = ("".join(words[:count]) for count in range(len(words), 0, -1))
        node = next((name for name in prefixes if name in targets), None) if slash else None
        labels.append(labels[-1] if node is None else (node, f"{path or 'model'} ({targets[node]})"))
    runs = itertools.groupby(zip(labels[1:], layers, strict=True), key=lambda pair: pair[0])
    return [_Op(label, [layer for _, layer in run]) for (_, label), run in runs]


def _results(network: Any, done: Sequence[_Op], rest: Sequence[_Op]) -> list[Any]:
    """The input-dependent tensors that the ops in ``done`` compute for later ops, or as network outputs."""
    varying = dict.fromkeys(network.get_input(index) for index in range(network.num_inputs))
    for layer in (layer for op in done for layer in op.layers):
        if any(tensor in varying for tensor in _inputs(layer)):
            varying.update(dict.fromkeys(layer.get_output(index) for index in range(layer.num_outputs)))
    read = {tensor for op in rest for layer in op.layers for tensor in _inputs(layer)}
    return [
        tensor
        for tensor in varying
        if (tensor in read or tensor.is_network_output)
        and not (tensor.is_network_input or tensor.is_shape_tensor)
        and tensor.dtype.name in _OUTPUT_TYPES
    ]


@contextmanager
def _as_outputs(network: Any, tensors: Sequence[Any]) -> Iterator[None]:
    """Temporarily makes these tensors the only outputs. The builder drops layers that lead to no output."""

    def swap(old: Sequence[Any], new: Sequence[Any]) -> None:
        for tensor in old:
            network.unmark_output(tensor)
        for tensor in new:
            network.mark_output(tensor)

    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    swap(outputs, tensors)
    try:
        yield
    finally:
        swap(tensors, outputs)


def _inputs(layer: Any) -> list[Any]:
    return [layer.get_input(index) for index in range(layer.num_inputs)]


def _mentions(error: str, name: str) -> bool:
    return name in error and re.search(rf"(?<![\w./]){re.escape(name)}(?!\d)", error) is not None


def _kind(error: str | None) -> str | None:
    """The error without the builder's internal numbering and the name of the API call that failed."""
    return error and re.sub(r"\d+", "", error.partition("Error Code")[2] or error)
