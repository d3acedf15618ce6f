"""Applies comfy-kitchen's recipes."""

from typing import Any

from torch import nn


def quantize_layer(kitchen: Any, setting: str, dense: nn.Linear) -> nn.Module:
    options = {"per_channel": True} if "INT8" in setting else {}
    tensor = kitchen.QuantizedTensor.from_float(dense.weight.data, setting, **options)
    dense.weight = nn.Parameter(tensor, requires_grad=False)
    return dense
