"""Removes scales of 0 without changing a weight's values. TensorRT's dequantize needs positive scales."""

import dataclasses

import torch
from torch import Tensor

from trtquant.formats.elements import Element
from trtquant.formats.weight import QuantizedWeight

_FP8_ONE = 0x38


def with_positive_scales(weight: QuantizedWeight, dtype: torch.dtype = torch.float32) -> QuantizedWeight:
    """Gives each block whose scale is 0 in ``dtype`` codes of 0 and a positive scale.

    The element must be one that TensorRT has, and each block must fill whole bytes. The returned codes are in
    TensorRT's form. Zero points and offsets are dropped, because a dequantize layer does not take them.
    """
    codes, scales = weight.tensorrt_codes(), weight.scales
    if isinstance(scales, QuantizedWeight) and scales.blocks == 1 and scales.element is Element.FP8:
        is_zero = (scales.code_values() * scales.decoded_scales() == 0)[scales.codes.int()]
    else:
        is_zero = weight.decoded_scales().to(dtype) == 0
    if is_zero.any():
        blocks, dead = codes.view(*weight.grid[:-1], -1), is_zero.view(weight.scale_grid)
        if (blocks.amax(-1, keepdim=True) * dead).any():  # Copy the codes only if some must change.
            codes = blocks.masked_fill(dead, 0).flatten()
        scales = scales.masked_fill(is_zero, 1) if isinstance(scales, Tensor) else _nested(scales, is_zero)
    return dataclasses.replace(
        weight,
        codes=codes,
        scales=scales,
        zero_points=None,
        offset=None,
        high_first=False,
        twos_complement=weight.element is Element.INT4,
    )


def with_positive_block_scales(weight: QuantizedWeight) -> QuantizedWeight:
    """Does the same for an NVFP4 weight, but keeps its layout. Any other weight is returned as it is."""
    scales = weight.scales
    if weight.element is not Element.FP4 or isinstance(scales, Tensor) or scales.element is not Element.FP8:
        return weight
    is_plain = scales.blocks == 1 and not scales.skip and weight.is_symmetric
    if not is_plain or weight.block % 2 or weight.count % weight.block or weight.codes.is_meta:
        return weight  # TensorRT's FP4 type cannot hold it.
    least = int(scales.codes.view(torch.int8).amin())
    if least > 0 and scales.code_values()[least] * scales.decoded_scales() > 0:
        return weight
    positive = with_positive_scales(dataclasses.replace(weight, high_first=False))
    return dataclasses.replace(positive, high_first=weight.high_first)


def _nested(scales: QuantizedWeight, is_zero: Tensor) -> QuantizedWeight:
    """Replaces the zeros in NVFP4's block scales, which are FP8 codes with one global scale."""
    assert isinstance(scales.scales, Tensor)
    return dataclasses.replace(
        scales,
        codes=scales.codes.masked_fill(is_zero, _FP8_ONE),
        scales=scales.scales.masked_fill(scales.scales == 0, 1),
    )
