"""The ``dequantized`` reference: weights from each library's own dequantize, in PyTorch's float32 kernels.

A weight is dequantized only while it is used, so the whole model is never dense. An input quantizer that is a
separate step still runs. One that is inside a library's kernel is dropped along with that kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trtquant.accuracy import libraries
from trtquant.accuracy.libraries import plain
from trtquant.core.libraries import functions, is_from

_MATMULS = {
    *("linear", "embedding", "multi_head_attention_forward", "einsum", "matmul", "__matmul__", "mm", "addmm"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
}


def adjust(model: nn.Module) -> None:
    """Converts a copy of the model to float32, without writing to the tensors that it shares."""
    for module in model.modules():
        # A quantizer must get its weight in the type that it was calibrated on. InFloat32 widens the result.
        quantizes = hasattr(module, "weight_quantizer") or getattr(module, "weight_qtype", None) is not None
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            stays = (name == "weight" and quantizes) or is_from(module, "modelopt", "TensorQuantizer")
            if type(tensor) in (Tensor, nn.Parameter) and not stays:
                table: Any = module._parameters if name in module._parameters else module._buffers
                table[name] = widened(tensor)
        for use_float_kernels in functions(libraries.__name__, "use_float_kernels").values():
            use_float_kernels(module)


def widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x


class InFloat32(TorchFunctionMode):
    """Dequantizes the operands of every matmul, convolution and embedding, and casts them to float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _MATMULS:
            args, kwargs = pytree.tree_map(lambda x: widened(plain(x)), (args, kwargs))
        return func(*args, **(kwargs or {}))
