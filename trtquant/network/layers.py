"""The plain layer list. Kinds, types and enum values are TensorRT's own names, as text."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from trtquant.errors import SimulationError


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, with the type and shape that TensorRT inferred for it. A size of -1 is dynamic."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    """The very bytes that TensorRT points to."""

    dtype: str
    count: int
    data: memoryview


@dataclass(frozen=True, eq=False)
class Layer:
    kind: str
    name: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Network:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    layers: tuple[Layer, ...]
    """In an order in which they can run."""
    owner: object
    """Keeps the memory behind the weights alive."""


def in_order(layers: Iterable[Layer], wanted: Iterable[Value]) -> tuple[Layer, ...]:
    """The layers that the wanted values depend on, each as late as its first use allows.

    So a weight is decoded just before its matmul, and the whole model is never dense at once.
    """
    producers = {value: layer for layer in layers for value in layer.outputs}
    position = {layer: index for index, layer in enumerate(producers.values())}
    done: dict[Layer, None] = {}
    entered: set[Layer] = set()
    stack = [producers[value] for value in wanted if value in producers]
    while stack:
        layer = stack[-1]
        sources = [producers[v] for v in layer.inputs if v in producers and producers[v] not in done]
        if not sources:
            done[stack.pop()] = None
        elif layer in entered:
            raise SimulationError(f"{layer.name} is part of a loop, which the simulator does not know.")
        else:
            entered.add(layer)
            stack += sorted(sources, key=position.__getitem__, reverse=True)
    return tuple(done)
