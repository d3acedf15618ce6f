"""What a reader makes of a quantized layer."""

from dataclasses import dataclass

from trtquant.formats.activation import ActivationQuant
from trtquant.formats.weight import QuantizedWeight


@dataclass(frozen=True)
class QuantizedLayer:
    """The layer as its source library computes it, before any target is considered."""

    name: str
    source: str
    weight: QuantizedWeight
    activation: ActivationQuant | None = None
    note: str = ""
    exact: bool = True
    """False where this is not quite what the source computes; the note says how."""
