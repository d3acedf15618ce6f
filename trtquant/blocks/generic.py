"""Removes from a prepared block whatever would tell it from an equal block, so that one trace serves both."""

import torch
from torch import Tensor, nn

from trtquant.compiler import comfy_inputs
from trtquant.compiler.modelopt_wrappers import REFUSAL
from trtquant.core.errors import InputError
from trtquant.ops.modules import PackedWeight, Quantize, layer_name


def make_generic(block: nn.Module) -> None:
    """Changes a block of ``prepare(..., for_blocks=True)`` in place.

    Each op's spec then holds only a layout and the layer's name within the block, and calibrated scales are
    tensors. The block computes what it did before.
    """
    for module in block.modules():
        if REFUSAL in vars(module):
            raise InputError(vars(module)[REFUSAL])
    comfy_inputs.make_generic(block)
    tensors = (*block.buffers(), *block.parameters())
    device = tensors[0].device if tensors else torch.device("cpu")
    siblings: dict[str, dict[int, Tensor]] = {}
    for path, module in block.named_modules():
        if isinstance(module, PackedWeight):
            module.make_generic(name := layer_name(path, module))
            # Q, K and V are calibrated alike. If they read one scale, the plan quantizes their input once.
            module.share_nvfp4_input_scale(siblings.setdefault(name.rpartition(".")[0], {}))
        elif isinstance(module, Quantize):
            module.make_generic(layer_name(path, module), device)
