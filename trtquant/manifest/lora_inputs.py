"""Describes the engine inputs that hold each layer's LoRA matrices.

Each matrix is a separate input. If they were slices of one large input, the builder would add a copy kernel
for each.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LoraPair:
    down: str
    """Names the input of shape ``[rank, inputs]``, or ``[rank, channels, height, width]`` for a Conv2d."""
    up: str
    """Names the input of shape ``[outputs, rank]``. Its values include the adapter's scale."""


@dataclass(frozen=True)
class Route:
    """Maps a layer of a model's original checkpoint to the library's layers that it is split into."""

    parts: list[str]
    """The names of the library's layers, in the order of the original layer's rows."""
    order: list[int] = field(default_factory=list)
    """If the rows are reordered before the split: a permutation of ``len(order)`` equal groups of rows."""


@dataclass(frozen=True)
class LoraInputs:
    rank: int
    layers: dict[str, LoraPair]
    routes: dict[str, Route]
    """Keyed by the layer's name in the original checkpoint."""

    @property
    def names(self) -> set[str]:
        """The names of all the engine's inputs that hold a LoRA matrix."""
        return {name for pair in self.layers.values() for name in (pair.down, pair.up)}
