"""Quantizes and dequantizes an activation. The builder fuses the second half into the matmul."""

from trtquant.backend.torch_trt import trt
from trtquant.converters.net import ITensor, Net
from trtquant.formats import ActivationQuant
from trtquant.formats.activation import NVFP4_BLOCK


def fp8(net: Net, x: ITensor, activation: ActivationQuant) -> ITensor:
    scale = net.floats(activation.scale)
    return net.dequantize(net.add("quantize", x, scale, trt.fp8), scale, x.dtype)


def nvfp4(net: Net, x: ITensor, activation: ActivationQuant) -> ITensor:
    """Takes rank 2 or 3, with a static last axis of two or more whole blocks."""
    axis, global_scale = len(x.shape) - 1, net.floats(activation.scale)
    codes = net.add("dynamic_quantize", x, axis, NVFP4_BLOCK, trt.fp4, trt.fp8)
    net.last.set_input(1, global_scale)
    scales = net.dequantize(net.last.get_output(1), global_scale)
    return net.cast(net.dequantize(codes, scales, axis=axis), x.dtype)


def nvfp4_rows(net: Net, x: ITensor, activation: ActivationQuant, width: int, columns: int) -> ITensor:
    """Takes any rank with ``width`` values on the last axis, and gives a matrix of ``columns`` columns.

    It pads to two blocks at least: TensorRT takes a single block scale for a malformed per-tensor one.
    """
    padded = max(2, -(-width // NVFP4_BLOCK)) * NVFP4_BLOCK
    rows = net.resize_columns(net.reshape(x, -1, width), padded)
    return net.resize_columns(nvfp4(net, rows, activation), columns)
