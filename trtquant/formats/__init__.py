"""Private. The value types that readers produce and lowerings consume."""

from trtquant.formats.activation import ActivationQuant
from trtquant.formats.elements import Element
from trtquant.formats.layer import QuantizedLayer
from trtquant.formats.weight import QuantizedWeight

__all__ = ["ActivationQuant", "Element", "QuantizedLayer", "QuantizedWeight"]
