"""The lowering for MXFP8 and MXFP4 weights, in TensorRT's own types with E8M0 block scales."""

from torch import Tensor

from trtquant.backend.torch_trt import trt
from trtquant.converters.lowerings.base import LOW_NIBBLE_FIRST, Lowering, forms_of, unconfirmed
from trtquant.converters.net import DataType, ITensor, Net
from trtquant.formats import Element, QuantizedWeight
from trtquant.formats.activation import MX_BLOCK
from trtquant.ops.planning import Cost, Use


class MxDequantize(Lowering):
    """TensorRT-RTX has no MX matmul, so a kernel dequantizes the weight on every run, even for MX inputs."""

    name = "mx_dequantize"
    decodes = True
    has_block_dequantize = True

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        scales, is_fp4 = weight.scales, weight.element is Element.FP4
        if isinstance(scales, Tensor) or scales.element is not Element.E8M0:
            return "needs E8M0 scales"
        if not (use.target.has_fp4 if is_fp4 else use.target.has_fp8):
            return f"needs {weight.element.upper()}, which {use.target} lacks"
        if not forms_of(use).has_mx(weight.element):
            return (
                f"needs MX{weight.element.upper()}, which standard TensorRT is not known to take on this GPU"
            )
        if weight.block != MX_BLOCK or weight.stored_shape[-1] % MX_BLOCK or weight.blocks == 1:
            return f"needs two or more blocks of {MX_BLOCK} that divide the rows"
        return LOW_NIBBLE_FIRST if use.is_input and not weight.has_tensorrt_codes else None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        assert isinstance(weight.scales, QuantizedWeight)
        columns = weight.stored_shape[-1]
        rows, element = weight.count // columns, trt.fp4 if weight.element is Element.FP4 else trt.fp8
        codes = net.constant(weight.tensorrt_codes(), element, (rows, columns))
        scales = net.constant(weight.scales.codes, trt.e8m0, (rows, columns // MX_BLOCK))
        values = net.dequantize(codes, scales, dtype, block_shape=(1, MX_BLOCK))
        return net.reshape(values, *weight.stored_shape)

    def cost(self, weight: QuantizedWeight, use: Use) -> Cost:
        return Cost(weight.nbytes, note=unconfirmed(use))
