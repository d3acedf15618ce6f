"""Reads ModelOpt's packed weights after ``mtq.compress``. The checkpoint loaders also use ``block_float``."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from trtquant.core.errors import InputError
from trtquant.core.wording import dims
from trtquant.formats import Element, QuantizedWeight, constructors
from trtquant.formats.constructors import Shape
from trtquant.formats.packing import as_bytes
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers.modelopt_quantizer import unsupported


def read(wrapper: Any, quantizer: Any) -> QuantizedWeight:
    kind, shape = wrapper.metadata["qtensor_class"].__name__, tuple(wrapper.metadata["shape"])
    data, scales, sizes = wrapper.data, quantizer._scale, quantizer.block_sizes or {}
    if data.is_meta or scales.is_meta:
        raise InputError("its weight is on the meta device. Load the whole model into memory first.")
    block: Any = sizes.get(-1) or sizes.get(len(shape) - 1)
    if kind in ("FP8QTensor", "INT8QTensor"):
        codes = data[tuple(map(slice, shape))]
        tall = sizes.get(-2) or sizes.get(len(shape) - 2)
        return constructors.eight_bit(codes, scales, (tall or 1, block or 1) if block or tall else None)
    if kind == "INT4QTensor":  # Its blocks may straddle rows, and it stores the scales' reciprocals.
        codes, scales = as_bytes(data)[: math.prod(shape) // 2], constructors.floats(1 / scales.float())
        return QuantizedWeight("int4", Element.INT4, shape, codes, block, scales, high_first=True)
    if kind == "NVFP4QTensor":
        if scales.dtype == torch.uint8:
            raise unsupported("NVFP4 scales as TensorRT-LLM swizzles them")
        return block_float("nvfp4", shape, data, scales, block, quantizer._double_scale)
    if kind == "MXFP4QTensor":  # Its blocks may straddle rows.
        flat = block_float("mxfp4", (1, math.prod(shape)), data.reshape(-1), scales.reshape(-1), block)
        return dataclasses.replace(flat, shape=shape)
    if kind == "MXFP8QTensor":
        return block_float("mxfp8", shape, data, scales, block)
    raise unsupported(kind)


def block_float(
    format: str, shape: Shape, data: Tensor, scales: Tensor, block: int, global_scale: Tensor | None = None
) -> QuantizedWeight:
    """Reads NVFP4, MXFP4 or MXFP8 with the low nibble first and row-major scales. Rows may be padded."""
    is_nvfp4, element = format == "nvfp4", Element.FP8 if format == "mxfp8" else Element.FP4
    code_types = (torch.float8_e4m3fn,) if format == "mxfp8" else (torch.uint8, torch.float4_e2m1fn_x2)
    scale_types = (torch.uint8, torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu)
    if data.dtype not in code_types or scales.dtype not in scale_types:
        raise InputError(
            f"{data.dtype} codes with {scales.dtype} scales do not make an {format.upper()} weight. "
            + SAME_CHECKPOINT
        )
    if is_nvfp4 and (global_scale is None or global_scale.numel() != 1):
        raise InputError(f"an NVFP4 weight needs one global scale. {SAME_CHECKPOINT}")
    if global_scale is None:
        nested = constructors.e8m0_scales(scales)
    else:
        nested = constructors.fp8_scales(scales, global_scale)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    stored = data.numel() * 8 // element.bits // rows
    has_other_rows = data.ndim == len(shape) == 2 and len(data) != rows
    if has_other_rows or stored not in (columns, columns + -columns % block):
        raise InputError(
            f"{dims(data.shape)} bytes do not make a {dims(shape)} {format} weight. {SAME_CHECKPOINT}"
        )
    weight = constructors.in_blocks(format, element, (rows, stored), as_bytes(data), nested, (1, block))
    return dataclasses.replace(weight, shape=shape, padding=weight.stored_shape[-1] - columns)
