"""The second reference: each library's own dequantize, and PyTorch's float32 kernels.

A weight is dequantized when it is used, so the whole model is never dense. Input quantizers that are
steps of their own stay; those inside a library's kernel go with that kernel.
"""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trtquant.accuracy.libraries import is_from, plain

_PRODUCTS = {
    *("linear", "embedding", "multi_head_attention_forward", "einsum", "matmul", "__matmul__", "mm", "addmm"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
}


def adjust(model: nn.Module) -> None:
    """``model`` is a copy that shares its tensors with the user's."""
    for module in model.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            # A quantizer must see its weight as it was calibrated on. The product widens the result.
            is_source = name == "weight" and hasattr(module, "weight_quantizer")
            is_source = is_source or (name == "weight" and getattr(module, "weight_qtype", None) is not None)
            if type(tensor) in (Tensor, nn.Parameter) and not is_source and not _is_quantizer(module):
                table: Any = module._parameters if name in module._parameters else module._buffers
                table[name] = widened(tensor)
        if is_from(module, "bitsandbytes", "Linear4bit", "Linear8bitLt"):
            module.forward = functools.partial(_bitsandbytes_linear, module)
        elif is_from(module, "bitsandbytes", "Embedding4bit", "Embedding8bit"):
            module.forward = functools.partial(_bitsandbytes_embedding, module)


def widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


class InFloat32(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__name__", None) in _PRODUCTS:
            args, kwargs = pytree.tree_map(lambda x: widened(plain(x)), (args, kwargs))
        return func(*args, **(kwargs or {}))


def _is_quantizer(module: nn.Module) -> bool:
    return is_from(module, "modelopt", "TensorQuantizer")


def _bitsandbytes_linear(layer: Any, x: Tensor) -> Tensor:
    return functional.linear(x, _bitsandbytes_weight(layer), layer.bias)


def _bitsandbytes_embedding(layer: Any, input: Tensor) -> Tensor:
    return functional.embedding(input, _bitsandbytes_weight(layer))


def _bitsandbytes_weight(layer: Any) -> Tensor:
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
    # In whole blocks: the library's AVX512 kernel errs on blocks that straddle rows.
    shape, data = torch.Size(state.shape), data.reshape(-1).view(torch.uint8)
    blocks = -(-shape.numel() // state.blocksize)
    state.shape, state.dtype = (blocks, state.blocksize), torch.float32
    data = functional.pad(data, (0, blocks * state.blocksize // 2 - len(data)))
    values: Tensor = library.dequantize_4bit(data.view(-1, 1), state)
    return values.flatten()[: shape.numel()].view(shape)
