"""Lowerings for INT8 weights with one scale or one per row. The builder fuses both of them."""

from torch import Tensor

from trtquant.backend.torch_trt import HAS_INT8_CONVOLUTION, trt
from trtquant.converters.lowerings import offsets
from trtquant.converters.lowerings.base import ONLY_CONSTANTS, Lowering, forms_of, has_row_scales, unconfirmed
from trtquant.converters.lowerings.fp8 import by_row, row_scales_left_out
from trtquant.converters.net import DataType, ITensor, Net
from trtquant.formats import Element, QuantizedWeight
from trtquant.ops.planning import Cost, Use


class Int8Matmul(Lowering):
    """With INT8 inputs, the matmul or convolution runs in INT8."""

    name = "int8_matmul"
    narrow = True

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        if reason := _refusal(weight, use):
            return reason
        if not has_row_scales(use.inputs, "int8") or use.consumer not in ("linear", "convolution"):
            return "needs INT8 inputs with one scale, or one per token"
        if use.consumer == "convolution" and not HAS_INT8_CONVOLUTION:
            return "needs INT8 convolutions, which TensorRT-RTX 1.6 lacks"
        if use.is_input and use.consumer != "linear":
            return ONLY_CONSTANTS
        return None if weight.is_symmetric else "needs no zero points"

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        return by_row(net, weight, trt.int8, dtype)

    def outer_scales(self, weight: QuantizedWeight) -> Tensor | None:
        return row_scales_left_out(weight)


class Int8WeightMatmul(Lowering):
    """With other inputs, the matmul runs in floats and its kernel dequantizes the weight as it reads it."""

    name = "int8_weight_matmul"

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        if reason := _refusal(weight, use):
            return reason
        if use.consumer != "linear":
            return "needs a linear layer"
        if use.is_input:
            return ONLY_CONSTANTS
        return f"needs offsets that {use.dtype} can hold" if offsets.overflow(weight, use.dtype) else None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        return by_row(net, weight, trt.int8, dtype)

    def leftover(self, weight: QuantizedWeight) -> Tensor | None:
        return offsets.leftover(weight)

    def cost(self, weight: QuantizedWeight, use: Use) -> Cost:
        return Cost(
            weight.codes.nbytes + 4 * weight.blocks + offsets.nbytes(weight, use), note=unconfirmed(use)
        )


def _refusal(weight: QuantizedWeight, use: Use) -> str | None:
    if weight.element is not Element.INT8:
        return f"needs int8 codes, got {weight.element}"
    if not forms_of(use).has_int8:
        return f"needs INT8 beside FP8, which standard TensorRT refuses on {use.target}"
    if not weight.is_per_row or weight.padding or (not use.is_input and (weight.decoded_scales() < 0).any()):
        return "needs one scale or one per row, and no negative scale"
    return "needs a weight that is not quantized again" if use.rounded else None
