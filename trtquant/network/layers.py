"""The plain layer list. Kinds, types and enum values are TensorRT's own names, as text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtquant.errors import SimulationError


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, with the type and shape that TensorRT inferred for it. A size of -1 is dynamic."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def fits(self, shape: Sequence[int]) -> bool:
        sizes = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(expected in (-1, size) for expected, size in sizes)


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
    marks: tuple[tuple[str, Value, Value], ...] = ()
    """Named parts, each from one value to another."""
    named: Mapping[str, Value] = field(default_factory=dict)
    """The values that stand for a tensor of the model."""

    def cuts(self) -> Iterator[tuple[str, "Network"]]:
        """Each marked part that depends on its one input alone, as a network of its own."""
        producers = {value: layer for layer in self.layers for value in layer.outputs}
        for name, source, result in self.marks:
            inside, stack = dict[Layer, None](), [result]
            while stack and (stack[-1] is source or stack[-1] in producers):
                if (value := stack.pop()) is not source and producers[value] not in inside:
                    inside[producers[value]] = None
                    stack += filter(None, producers[value].inputs)
            if not stack:
                yield name, Network((source,), (result,), in_order(inside, [result]), self.owner)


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
