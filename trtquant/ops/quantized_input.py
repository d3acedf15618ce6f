"""Marks an input that the model's own code has quantized, which ``quantize_inputs`` then leaves alone."""

import functools

import torch
from torch import Tensor


class _Traced(Tensor):
    """Such an input under Dynamo, which does not call a method that is set on a tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def dequantize(self) -> Tensor:
        return self.detach()


def marked(x: Tensor) -> Tensor:
    """The mark is a ``dequantize`` that keeps the dtype, where Tensor's own would make it float32."""
    if torch.compiler.is_dynamo_compiling():
        return x.as_subclass(_Traced)
    vars(x)["dequantize"] = functools.partial(Tensor.detach, x.detach())
    return x


def is_marked(x: Tensor) -> bool:
    return isinstance(x, _Traced) if torch.compiler.is_dynamo_compiling() else "dequantize" in vars(x)
