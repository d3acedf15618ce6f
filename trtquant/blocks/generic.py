"""Removes from a prepared block whatever would tell it from an equal block, so that one trace serves both."""

import torch
from torch import nn

from trtquant.compiler import comfy_inputs
from trtquant.compiler.modelopt_wrappers import REFUSAL
from trtquant.core.errors import InputError
from trtquant.ops.modules import PackedWeight, Quantize, layer_name


def make_generic(block: nn.Module, name: str) -> None:
    """Changes a block of ``prepare(..., for_blocks=True)`` in place. ``name`` is its path in the model.

    Each op's spec then holds only a layout and the layer's name within the block, and calibrated scales are
    tensors. The block computes what it did before.
    """
    for module in block.modules():
        if REFUSAL in vars(module):
            raise InputError(vars(module)[REFUSAL])
    comfy_inputs.make_generic(block)
    tensors = (*block.buffers(), *block.parameters())
    device = tensors[0].device if tensors else torch.device("cpu")
    for path, module in block.named_modules():
        if isinstance(module, PackedWeight):
            module.make_generic(layer_name(path, module))
        elif isinstance(module, Quantize):
            module.make_generic(layer_name(path, module), device)
