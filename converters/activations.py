"""Quantizes and dequantizes an activation. The builder fuses the second half into the matmul."""

from trtquant.backend.torch_trt import trt
from trtquant.converters.net import ITensor, Net
from trtquant.formats import ActivationQuant
from trtquant.formats.activation import NVFP4_BLOCK


def fp8(net: Net, x: ITensor, activation: ActivationQuant) -> ITensor:
    scale = net.floats(activation.scale)
    return net.dequantize(net.add("quantize", x, scale, trt.fp8), scale, x.dtype)


def nvfp4(net: Net, rows: ITensor, activation: ActivationQuant, columns: int) -> ITensor:
    """Takes a matrix of static width, and gives one that is cropped or zero-padded to ``columns``.

    A matrix, because TensorRT-RTX 1.6 fails on any other rank when a length is dynamic. Two blocks at
    least, because TensorRT takes a single block scale for a malformed per-tensor one.
    """
    blocks = max(2, -(-rows.shape[1] // NVFP4_BLOCK))
    padded = net.resize_columns(rows, blocks * NVFP4_BLOCK)
    global_scale = net.floats(activation.scale)
    codes = net.add("dynamic_quantize", padded, 1, NVFP4_BLOCK, trt.fp4, trt.fp8)
    net.last.set_input(1, global_scale)
    scales = net.dequantize(net.last.get_output(1), global_scale)
    return net.resize_columns(net.cast(net.dequantize(codes, scales, axis=1), rows.dtype), columns)
