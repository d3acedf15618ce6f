"""Lets compressed-tensors' layers serve as the reference of a check."""

from typing import Any

from trtquant.accuracy.libraries.from_pretrained import reload as reload
from trtquant.accuracy.libraries.target_types import lacks
from trtquant.core.target import Target


def adjust(name: str, layer: Any, target: Target) -> None:
    """Turns off the layer's input quantization if the target lacks its type."""
    inputs = layer.quantization_scheme.input_activations if hasattr(layer, "quantization_scheme") else None
    if inputs and inputs.type == "float" and lacks(target, (2, 1) if inputs.num_bits == 4 else (4, 3)):
        layer.quantization_scheme = layer.quantization_scheme.model_copy(update={"input_activations": None})
