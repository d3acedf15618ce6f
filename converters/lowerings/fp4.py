"""Lowerings for NVFP4 weights in TensorRT's own FP4 type.

One dequantize layer turns the FP8 block scales into floats, and a second applies them to the FP4 codes. Both
give float32, and a cast follows. A block dequantize must return the type of its scales, and 16-bit scales
would be rounded, or would underflow for small weights. The cast does not prevent fusion.

For a weight that is an input, the first layer has a scale of 1, and the global scale is applied afterwards.
Its FP8 block scales must be positive.
"""

from torch import Tensor

from trtquant.backend.torch_trt import trt
from trtquant.converters.lowerings.base import LOW_NIBBLE_FIRST, NO_FP8_BLOCKS, Lowering, forms_of
from trtquant.converters.net import DataType, ITensor, Net
from trtquant.core.target import Target
from trtquant.formats import Element, QuantizedWeight
from trtquant.formats.activation import NVFP4_BLOCK
from trtquant.formats.zero_scales import with_positive_scales
from trtquant.ops.planning import Use


class Fp4Matmul(Lowering):
    """With NVFP4 inputs, the builder fuses the dequantize layers into an FP4 matmul."""

    name = "fp4_matmul"
    narrow = True

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        if reason := _refusal(weight, use.target):
            return reason
        if use.consumer != "linear" or use.rounded or use.inputs is None or use.inputs.format != "nvfp4":
            return "needs NVFP4 inputs"
        if weight.block != NVFP4_BLOCK:
            return f"needs blocks of {NVFP4_BLOCK}, got {weight.block}"
        return None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        if weight.is_input:
            return _without_global_scale(net, weight, dtype)
        weight = with_positive_scales(weight)
        scale_codes, global_scale = _scale_parts(net, weight)
        return _decode(net, weight, net.dequantize(scale_codes, net.floats(global_scale)), dtype)

    def outer_scales(self, weight: QuantizedWeight) -> Tensor | None:
        return _global_scale(weight) if weight.is_input else None

    def swaps_pairs(self, weight: QuantizedWeight) -> bool:
        return weight.is_input and weight.high_first


class Fp4Dequantize(Lowering):
    """With other inputs, a kernel dequantizes the weight on every run."""

    name = "fp4_dequantize"
    decodes = True
    has_block_dequantize = True

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        if reason := _refusal(weight, use.target):
            return reason
        if forms_of(use).is_standard:
            return NO_FP8_BLOCKS
        if use.is_input and weight.high_first:
            return LOW_NIBBLE_FIRST
        return "needs more than one row" if weight.count == weight.stored_shape[-1] else None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        if weight.is_input:
            values = _without_global_scale(net, weight, trt.float32)
            scale = net.floats_as(_global_scale(weight), trt.float32, *values.shape)
            return net.cast(net.multiply(values, scale), dtype)
        weight = with_positive_scales(weight)
        # With a single global scale, TensorRT-RTX 1.6 would store the FP8 block scales as floats. It keeps
        # them packed if the global scale is repeated for each row.
        scale_codes, global_scale = _scale_parts(net, weight)
        rows, per_row = scale_codes.shape
        repeated = net.floats(global_scale.expand(rows), rows, 1)
        return _decode(net, weight, net.dequantize(scale_codes, repeated, block_shape=(1, per_row)), dtype)


def _refusal(weight: QuantizedWeight, target: Target) -> str | None:
    scales = weight.scales
    if weight.element is not Element.FP4:
        return f"needs fp4 codes, got {weight.element}"
    if not target.has_fp4:
        return f"needs FP4, which {target} lacks"
    if isinstance(scales, Tensor) or scales.element is not Element.FP8 or scales.blocks != 1:
        return "needs FP8 block scales under one global scale"
    if scales.skip or weight.skip or not weight.is_symmetric or weight.tile[0] > 1:
        return "needs one-dimensional blocks that start at the first code, and no zero points"
    if weight.stored_shape[-1] % weight.block or weight.stored_shape[-1] == weight.block:
        return "needs two or more whole blocks in a row"
    return None


def _global_scale(weight: QuantizedWeight) -> Tensor:
    assert isinstance(weight.scales, QuantizedWeight)
    assert isinstance(weight.scales.scales, Tensor)
    return weight.scales.scales


def _without_global_scale(net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
    return _decode(net, weight, net.dequantize(_scale_parts(net, weight)[0], net.floats(1.0)), dtype)


def _scale_parts(net: Net, weight: QuantizedWeight) -> tuple[ITensor, Tensor]:
    scales = weight.scales
    assert isinstance(scales, QuantizedWeight)
    per_row = weight.stored_shape[-1] // weight.block
    return net.constant(scales.codes, trt.fp8, (weight.blocks // per_row, per_row)), _global_scale(weight)


def _decode(net: Net, weight: QuantizedWeight, scales: ITensor, dtype: DataType) -> ITensor:
    codes = net.constant(weight.codes, trt.fp4, (scales.shape[0], weight.stored_shape[-1]))
    return net.reshape(net.cast(net.dequantize(codes, scales, axis=1), dtype), *weight.stored_shape)
