"""Turns each TensorRT loop, which lies scattered among the other layers, into one layer with a body."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trtquant.errors import SimulationError
from trtquant.network.layers import Layer, Value, in_order


@dataclass(frozen=True)
class Loop:
    limits: list[Layer]
    iterators: list[Layer]
    recurrences: list[Layer]
    results: list[Layer]
    body: tuple[Layer, ...]


def gather_loops(layers: Sequence[Layer]) -> list[Layer]:
    """A LOOP layer's inputs are all the values from outside that the loop reads."""
    boundaries: dict[str, list[Layer]] = defaultdict(list)
    readers: dict[Value | None, list[Layer]] = defaultdict(list)
    for layer in layers:
        if "loop" in layer.attributes:
            boundaries[layer.attributes["loop"]].append(layer)
        for value in layer.inputs:
            readers[value].append(layer)
    inside: set[Layer] = set()
    loops = []
    for name, boundary in boundaries.items():
        limits, iterators, recurrences, results = (
            [layer for layer in boundary if layer.kind == kind]
            for kind in ("TRIP_LIMIT", "ITERATOR", "RECURRENCE", "LOOP_OUTPUT")
        )
        members = [*iterators, *recurrences]
        for member in members:  # Grows as it goes, up to the loop's outputs.
            following = (reader for value in member.outputs for reader in readers[value])
            members += dict.fromkeys(r for r in following if r not in members and r not in boundary)
        body = [layer for layer in members if layer not in boundary]
        if any("loop" in layer.attributes for layer in body):
            raise SimulationError(f"{name} holds another loop, which the simulator does not know.")
        made = {value for layer in members for value in layer.outputs}
        needed = [value for layer in (*boundary, *body) for value in layer.inputs if value is not None]
        loop = Loop(limits, iterators, recurrences, results, in_order(body, needed))
        inputs = tuple(dict.fromkeys(value for value in needed if value not in made))
        loops.append(Layer("LOOP", name, inputs, tuple(layer.outputs[0] for layer in results), {"loop": loop}))
        inside.update(boundary, body)
    return [layer for layer in layers if layer not in inside] + loops
