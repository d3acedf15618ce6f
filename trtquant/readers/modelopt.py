"""ModelOpt's modules after ``mtq.quantize``."""

import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from trtquant.errors import InputError, about
from trtquant.readers.found import Bypassed, Found, InGraph, Linear, forward_comes_from
from trtquant.readers.modelopt_quantizer import SOURCE, Quantizer, format_of, quantized_layer, unsupported


def read(name: str, module: nn.Module) -> Found | None:
    modules = sys.modules.get("modelopt.torch.quantization.nn")
    if modules is None:
        return None
    if isinstance(module, modules.TensorQuantizer):
        quantizer = _quantizer(module)
        return None if quantizer is None else InGraph(SOURCE, quantizer.format)
    # MultiheadAttention never calls its out_proj, which has this class, and only reads its weight.
    if isinstance(module, NonDynamicallyQuantizableLinear) and isinstance(module, modules.QuantInputBase):
        return Bypassed()
    return _linear(name, module) if _is_plain_linear(module, modules) else None


def _is_plain_linear(module: Any, modules: Any) -> bool:
    """Any other layer keeps its own code, and its quantizers are read from the exported graph."""
    if not all(isinstance(module, base) for base in (nn.Linear, modules.QuantLinearConvBase)):
        return False
    quantizers = [module.input_quantizer, module.weight_quantizer, module.output_quantizer]
    return (
        forward_comes_from(module, [modules.QuantLinearConvBase, modules.QuantInputBase])
        and all(isinstance(q, modules.TensorQuantizer) for q in quantizers)
        and all(q.pre_quant_scale is None and not q.rotate_is_enabled for q in quantizers)
        and not module.output_quantizer.is_enabled
    )


def _linear(name: str, module: Any) -> Linear | None:
    with about("weight_quantizer"):
        for_weight = _quantizer(module.weight_quantizer)
    if for_weight is None:
        return None
    with about("input_quantizer"):
        for_input = _quantizer(module.input_quantizer)
    layer = quantized_layer(name, for_weight.pack(module.weight), for_input)
    return Linear(layer, module.bias, module.weight.dtype, keeps_float_weight=True)


def _quantizer(q: Any) -> Quantizer | None:
    """None if the quantizer passes its input through."""
    if not q.is_enabled:
        return None
    if q._if_calib:
        raise InputError("this quantizer is still calibrating. Let mtq.quantize or mtq.calibrate finish.")
    if not q._if_quant:
        return None
    if not q.fake_quant:
        raise InputError("trtquant cannot read a compressed layer. Pass the model from before mtq.compress.")
    blocks = q.block_sizes or {}
    sizes = {axis: size for axis, size in blocks.items() if isinstance(axis, int)}
    block = next(iter(sizes.values()), None)
    format = format_of(q.num_bits, blocks.get("scale_bits"), block)
    for feature, present in {
        "blocks with static scales": blocks and blocks.get("type") != "dynamic",
        "blocks on any axis but the last": sizes and set(sizes) != {-1},
        "four-over-six scaling": blocks.get("four_over_six"),
        "scales found at run time": q._dynamic,
        "a bias": q.bias is not None,
        "a custom backend": q.backend is not None,
    }.items():
        if present:
            raise unsupported(f"{format.upper()} with {feature}")
    amax = torch.tensor(448.0) if q._use_constant_amax else q.amax
    if amax is None or amax.is_meta:
        raise InputError(
            "this quantizer is not calibrated. Give mtq.quantize a forward_loop that reaches this layer, "
            "or disable the quantizer."
        )
    return Quantizer(format, amax.detach(), block)
