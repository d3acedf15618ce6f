"""A network as a plain list of layers. Kinds, dtypes and enum values are TensorRT's names, as strings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtquant.core.errors import SimulationError

Dims = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, with the dtype and shape that TensorRT inferred for it. A size of -1 is dynamic."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def fits(self, shape: Sequence[int]) -> bool:
        sizes = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(expected in (-1, size) for expected, size in sizes)


@dataclass(frozen=True)
class Weights:
    """A view of the bytes that TensorRT's network points to, and not a copy."""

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
    """Ordered so that each layer comes after the layers that it depends on."""
    owner: object
    """Keeps the memory behind the weights alive."""
    marks: tuple[tuple[str, Value, Value], ...] = ()
    """Named parts of the network, such as quantized layers, each with its input and its output."""
    named: Mapping[str, Value] = field(default_factory=dict)
    """The value that computes each node of the self-check's reference graph, by the node's name."""

    def cuts(self) -> Iterator[tuple[str, "Network"]]:
        """Each marked part that depends only on its own input, as a separate network."""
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
    """The layers that the wanted values depend on, each placed as late as its first use allows.

    So a weight is dequantized just before its matmul, and the whole model is never held as floats at once.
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
