"""The reader for torchao's ``Int8Tensor`` and ``Float8Tensor``, built on the public ``register_reader``."""

from typing import Any

import torch

from trtquant.core.errors import InputError
from trtquant.readers.registry import WeightParts, register_reader


def _int8(tensor: Any) -> WeightParts:
    inputs, options = tensor.act_quant_kwargs, {}
    if inputs is not None:
        scale = tensor.act_quant_scale
        _refuse(
            {
                f"mapping_type={inputs.mapping_type.name}": inputs.mapping_type.name != "SYMMETRIC",
                "reduce_range": inputs.reduce_range,
                "more than one static scale": scale is not None and scale.numel() != 1,
            }
        )
        # torchao divides the range from -amax to amax into 255 steps, so amax maps to 127.5.
        options = {"input_format": "int8", "input_span": _span(inputs.granularity), "input_peak": 127.5}
        options["input_scale"] = None if scale is None else scale.item()
    return WeightParts(
        codes=tensor.qdata,
        scales=tensor.scale,
        zero_points=tensor.zero_point,
        input_multiplier=tensor.act_pre_scale,
        **options,
    )


def _float8(tensor: Any) -> WeightParts:
    inputs = tensor.act_quant_kwargs
    if inputs is None:
        return WeightParts(codes=tensor.qdata, scales=tensor.scale)
    _refuse(
        {
            f"float8_dtype={inputs.float8_dtype}": inputs.float8_dtype != torch.float8_e4m3fn,
            "hp_value_lb": inputs.hp_value_lb is not None,
            "hp_value_ub": inputs.hp_value_ub is not None,
        }
    )
    span = _span(inputs.granularity)
    return WeightParts(codes=tensor.qdata, scales=tensor.scale, input_format="fp8", input_span=span)


def _span(granularity: Any) -> Any:
    kind = type(granularity).__name__
    if kind == "PerBlock" and set(granularity.block_size[:-1]) <= {1}:
        return granularity.block_size[-1]
    _refuse({repr(granularity): kind != "PerTensor" and (kind != "PerRow" or granularity.dim != -1)})
    return "tensor" if kind == "PerTensor" else "row"


def _refuse(features: dict[str, bool]) -> None:
    for feature, present in features.items():
        if present:
            raise InputError(
                f"trtquant cannot lower torchao's input quantization with {feature}. "
                "Quantize with its default options, or quantize only the weights."
            )


register_reader("torchao.quantization.Int8Tensor", _int8)
register_reader("torchao.quantization.Float8Tensor", _float8)
