"""Lets bitsandbytes' layers serve as the reference of a check."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trtquant.accuracy.libraries.from_pretrained import reload as reload
from trtquant.core.libraries import is_from
from trtquant.core.target import Target


def adjust(name: str, layer: Any, target: Target) -> None:
    """Protects the user's weight, which the forward would repack on some CPUs or strip of its scales."""
    if is_from(layer, "bitsandbytes", "Linear4bit", "Linear8bitLt", "Embedding4bit"):
        layer.support_avx512bf16_for_cpu = False
        weight: Any = Tensor._make_subclass(type(layer.weight), layer.weight.data, False)
        vars(weight).update(vars(layer.weight))
        layer._parameters["weight"] = weight
        if hasattr(layer, "state"):
            layer.state = copy.copy(layer.state)
            for holder in (weight, layer.state):  # Moving a quantized model leaves these two behind.
                if getattr(holder, "CB", None) is not None and weight.dtype == torch.int8:
                    holder.CB, holder.SCB = weight.data, holder.SCB.to(weight.device)


def use_float_kernels(layer: Any) -> None:
    if is_from(layer, "bitsandbytes", "Linear4bit", "Linear8bitLt"):
        layer.forward = lambda x: functional.linear(x, _weight(layer), layer.bias)
    elif is_from(layer, "bitsandbytes", "Embedding4bit", "Embedding8bit"):
        layer.forward = lambda input: functional.embedding(input, _weight(layer))


def _weight(layer: Any) -> Tensor:
    """The layer's weight, dequantized by bitsandbytes' own functions."""
    library, weight, data = sys.modules["bitsandbytes.functional"], layer.weight, layer.weight.data
    if not is_from(weight, "bitsandbytes", "Params4bit") and not hasattr(layer, "quant_state"):
        if data.is_floating_point():
            data, maxima, _ = library.int8_vectorwise_quant(data.to(torch.float16, copy=True))
        else:
            maxima = layer.state.SCB if getattr(weight, "SCB", None) is None else weight.SCB
        return torch.as_tensor(library.int8_vectorwise_dequant(data, maxima))
    state = copy.copy(getattr(weight, "quant_state", None) or layer.quant_state)
    if getattr(state, "packing_format_for_cpu", False):
        state.original_nested, scales = False, state.absmax.T.reshape(-1).float()
        data, state = library._convert_weight_packed_for_cpu_inverse(data, state)
        state.absmax = scales
    # Make each block a row, since the library's AVX512 kernel gets blocks that straddle rows wrong.
    shape, data = torch.Size(state.shape), data.reshape(-1).view(torch.uint8)
    blocks = -(-shape.numel() // state.blocksize)
    state.shape, state.dtype = (blocks, state.blocksize), torch.float32
    data = functional.pad(data, (0, blocks * state.blocksize // 2 - len(data)))
    values: Tensor = library.dequantize_4bit(data.view(-1, 1), state)
    return values.flatten()[: shape.numel()].view(shape)
