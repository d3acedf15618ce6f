"""FP8 weights in TensorRT's own FP8 type, with one scale or one per row."""

from torch import Tensor

from trtquant.backend.torch_trt import trt
from trtquant.converters.net import DataType, ITensor, Net
from trtquant.formats import ActivationQuant, Element, QuantizedWeight
from trtquant.target import Target


class Fp8Matmul:
    """With FP8 inputs, the builder fuses the dequantize layers into an FP8 matmul or convolution."""

    name = "fp8_matmul"

    def refusal(self, weight: QuantizedWeight, inputs: ActivationQuant | None, target: Target) -> str | None:
        if reason := _refusal(weight, target):
            return reason
        return "needs FP8 inputs" if inputs is None or inputs.format != "fp8" else None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        assert isinstance(weight.scales, Tensor)
        codes = net.constant(weight.codes, trt.fp8, weight.shape)
        if weight.blocks == 1:
            return net.dequantize(codes, net.floats(weight.scales), dtype)
        return net.dequantize(codes, net.floats(weight.scales, weight.blocks), dtype, axis=0)


class Fp8Dequantize:
    """With other inputs, a kernel decodes the weight on every run.

    The scales go in as blocks. TensorRT-RTX 1.6 folds the plain form to a 16-bit weight while building.
    """

    name = "fp8_dequantize"

    def refusal(self, weight: QuantizedWeight, inputs: ActivationQuant | None, target: Target) -> str | None:
        if reason := _refusal(weight, target):
            return reason
        return "needs more than one row and column" if weight.shape[0] in (1, weight.count) else None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        assert isinstance(weight.scales, Tensor)
        rows, columns = weight.shape[0], weight.count // weight.shape[0]
        codes = net.constant(weight.codes, trt.fp8, (rows, columns))
        scales = net.floats(weight.scales.expand(rows), rows, 1)
        values = net.dequantize(codes, scales, block_shape=(1, columns))
        return net.reshape(net.cast(values, dtype), *weight.shape)


def _refusal(weight: QuantizedWeight, target: Target) -> str | None:
    if weight.element is not Element.FP8:
        return f"needs fp8 codes, got {weight.element}"
    if not target.has_fp8:
        return f"needs FP8, which {target} lacks"
    per_tensor_or_row = weight.block in (weight.count, weight.count // weight.shape[0])
    if not per_tensor_or_row or not isinstance(weight.scales, Tensor):
        return "needs one float scale, or one per row"
    return None
