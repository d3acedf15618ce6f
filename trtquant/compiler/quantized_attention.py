"""Calls an attention module's quantizers where ModelOpt does, in ways that Dynamo can trace."""

import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trtquant.core.errors import InputError
from trtquant.ops import modules

_IMPLEMENTATION = "trtquant_quantized_operands"


@functools.cache
def in_diffusers(base: Any) -> Any:
    """A subclass of a diffusers attention module. Its processors call PyTorch's functions directly."""

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _QuantizedProducts(self):
            return super(cls, self).forward(*args, **kwargs)

    cls: Any = modules.subclass(base, {"forward": forward})
    return cls


class _QuantizedProducts(TorchFunctionMode):
    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention: Any = attention

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        own, kwargs = self.attention, kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            steps = {"query": own.q_bmm_quantizer, "key": own.k_bmm_quantizer, "value": own.v_bmm_quantizer}
            return own.bmm2_output_quantizer(_call(func, steps, args, kwargs))
        if func is torch.bmm:
            steps = {"input": own.softmax_quantizer, "mat2": own.v_bmm_quantizer}
            return own.bmm2_output_quantizer(_call(func, steps, args, kwargs))
        if func is torch.baddbmm:
            steps = {"input": None, "batch1": own.q_bmm_quantizer, "batch2": own.k_bmm_quantizer}
            return _call(func, steps, args, kwargs)
        return func(*args, **kwargs)


def _call(func: Callable[..., Tensor], steps: dict[str, Any], args: Sequence[Any], kwargs: Any) -> Tensor:
    """``steps`` has the names of the function's first parameters, each with its quantizer or None."""
    given = dict(zip(steps, args, strict=False)) | kwargs
    operands = [given.pop(name) if step is None else step(given.pop(name)) for name, step in steps.items()]
    return func(*operands, *args[len(steps) :], **given)


def refuse_unknown(name: str, attention: nn.Module, quantizers: Collection[str]) -> None:
    """Raises an error unless ``in_transformers`` can call these quantizers of the module."""
    if "p_bmm_quantizer" in quantizers:
        raise InputError(
            f"{name}: a block cannot quantize attention's probabilities. Disable p_bmm_quantizer."
        )
    if "config" not in vars(attention):
        raise InputError(
            f"{name}: a block cannot quantize the operands of an attention module that has no config. "
            "Disable its quantizers, or use trtquant.compile."
        )


def in_transformers(attention: nn.Module, original: type) -> None:
    """Makes a transformers attention module choose a function that quantizes its operands first."""
    sys.modules["transformers"].AttentionInterface.register(_IMPLEMENTATION, _quantized_operands)
    home = sys.modules[original.__module__]
    eager = getattr(home, "eager_attention_forward", None)
    vars(attention)["config"] = _Config(attention.config, home.ALL_ATTENTION_FUNCTIONS, eager)


class _Config:
    """The model's config, but for the name of the attention function. Masks follow the real one."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, real: Any, functions: Any, eager: Any) -> None:
        self._real, self._functions, self._eager = real, functions, eager

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


def _quantized_operands(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    config = module.config
    attend = config._functions.get(config._real._attn_implementation, config._eager)
    operands = module.q_bmm_quantizer(query), module.k_bmm_quantizer(key), module.v_bmm_quantizer(value)
    return attend(module, *operands, *args, **kwargs)
