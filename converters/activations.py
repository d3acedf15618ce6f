"""Quantizes and dequantizes an activation. The builder fuses the second half into the matmul."""

from trtquant.backend.torch_trt import trt
from trtquant.converters.net import ITensor, Net
from trtquant.formats import ActivationQuant
from trtquant.formats.activation import NVFP4_BLOCK


def fp8(net: Net, x: ITensor, activation: ActivationQuant) -> ITensor:
    scale = net.floats(activation.scale)
    return net.dequantize(net.add("quantize", x, scale, trt.fp8), scale, x.dtype)


def nvfp4(net: Net, x: ITensor, activation: ActivationQuant, width: int, columns: int) -> ITensor:
    """Takes any rank with ``width`` values on the last axis, and gives a matrix of ``columns`` columns.

    A matrix, because TensorRT-RTX 1.6 fails on an FP4 matmul of rank 3 with a dynamic length. The
    quantize layer itself takes rank 3, which is used where flattening first would cost a kernel. It needs
    two blocks at least, because TensorRT takes a single block scale for a malformed per-tensor one.
    """
    padded = max(2, -(-width // NVFP4_BLOCK)) * NVFP4_BLOCK
    shape = tuple(x.shape)
    flattening_copies = len(shape) == 3 and -1 in shape[:2] and 1 not in shape[:2]
    if not flattening_copies or shape[-1] != padded:
        x = net.resize_columns(net.reshape(x, -1, width), padded)
    axis, global_scale = len(x.shape) - 1, net.floats(activation.scale)
    codes = net.add("dynamic_quantize", x, axis, NVFP4_BLOCK, trt.fp4, trt.fp8)
    net.last.set_input(1, global_scale)
    scales = net.dequantize(net.last.get_output(1), global_scale)
    rows = net.reshape(net.dequantize(codes, scales, axis=axis), -1, padded)
    return net.resize_columns(net.cast(rows, x.dtype), columns)
