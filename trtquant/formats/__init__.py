"""Private. The library-independent types that describe a quantized layer.

Readers and checkpoint loaders produce them, and lowerings turn them into TensorRT layers.
"""

from trtquant.formats.activation import ActivationQuant
from trtquant.formats.elements import Element
from trtquant.formats.layer import QuantizedLayer
from trtquant.formats.weight import QuantizedWeight

__all__ = ["ActivationQuant", "Element", "QuantizedLayer", "QuantizedWeight"]
