"""What a reader can find in a module."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trtquant.formats import QuantizedLayer


@dataclass(frozen=True)
class Linear:
    """A module that is a quantized linear layer and nothing more, so that ours can replace it."""

    layer: QuantizedLayer
    bias: Tensor | None
    dtype: torch.dtype
    """The type of the weight before it was quantized."""
    compute_dtype: torch.dtype | None = None
    """The type that the input is cast to for the product, if it is."""
    keeps_float_weight: bool = False
    """Fake quantization: ``.weight`` is unquantized, and the product is PyTorch's, which follows autocast."""


@dataclass(frozen=True)
class InGraph:
    """A quantizer that the model's own code calls. Only the exported graph shows on what."""

    source: str
    format: str


@dataclass(frozen=True)
class Bypassed:
    """A layer with quantizers that never run, so that its float weight is what the model uses."""


Found = Linear | InGraph | Bypassed


def forward_comes_from(module: nn.Module, classes: Collection[type]) -> bool:
    """Whether only these classes define the module's forward, so that replacing it drops nothing."""
    # accelerate patches forward to move tensors between devices, which changes no value.
    patched = "forward" in vars(module) and not hasattr(module, "_hf_hook")
    definers = [cls for cls in type(module).__mro__ if "forward" in vars(cls)]
    return not patched and all(cls in (*classes, nn.Linear, nn.Module) for cls in definers)
