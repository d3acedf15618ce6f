"""Quantizes and dequantizes an activation. The builder fuses the second half into a narrow matmul."""

import torch

from trtquant.backend.torch_trt import HAS_INT8_CONVOLUTION, trt
from trtquant.converters.lowering import has_row_scales
from trtquant.converters.net import DataType, ITensor, Net
from trtquant.formats import ActivationQuant
from trtquant.formats.activation import INT8_RANGE, LEAST_SCALE


def for_narrow_matmul(
    net: Net, x: ITensor, activation: ActivationQuant, columns: int, like: ITensor
) -> tuple[ITensor, list[ITensor | float]]:
    """The operand from a matrix, and the factors that the product has yet to be multiplied by.

    TensorRT wants a constant scale. So an input with a run-time one is divided by it first, in float32.
    ``like`` is the input before it was flattened.
    """
    if activation.scale is not None:
        return _pair(net, x, activation, activation.scale, columns), []
    values = net.cast(net.copy(x) if net.shares_kernels else x, trt.float32)
    largest = _largest(net, values, activation, like)
    codes = net.binary("DIV", values, _scale_for(net, largest, activation))
    # Not the scale itself, which would get a kernel of its own for having two readers.
    return _pair(net, codes, activation, 1.0, columns), [largest, 1 / activation.largest]


def standalone(
    net: Net, x: ITensor, activation: ActivationQuant, width: int | None, scale: ITensor | None
) -> ITensor:
    """For any reader, so a calibrated 8-bit one keeps the form that a convolution or attention can fuse."""
    is_8bit = has_row_scales(activation, "fp8") or (
        has_row_scales(activation, "int8") and HAS_INT8_CONVOLUTION
    )
    if is_8bit and scale is None and activation.scale is not None:
        return _pair(net, x, activation, activation.scale, 0)
    if not needs_width(activation):
        return rounded(net, x, activation, scale)
    assert width is not None
    return net.unflatten_rows(rounded(net, net.reshape(x, -1, width), activation, scale), x, width)


def needs_width(activation: ActivationQuant) -> bool:
    return bool(activation.block or activation.outliers or isinstance(activation.span, int))


def rounded(
    net: Net, x: ITensor, activation: ActivationQuant, scale: ITensor | None, like: ITensor | None = None
) -> ITensor:
    """The rounded values, in a form that the builder takes for plain floats. With blocks, x is a matrix."""
    width = x.shape[-1] if len(x.shape) else 1
    if activation.block is not None and scale is None and (activation.scale or activation.format != "nvfp4"):
        return _pair(net, x, activation, activation.scale or 1.0, width)
    original = values = net.cast(x, trt.float32)
    if isinstance(activation.span, int):
        padded = width + -width % activation.span
        values = net.reshape(net.resize_columns(values, padded), -1, activation.span)
    if scale is not None:
        factor = net.binary("MAX", scale, LEAST_SCALE)
    else:
        factor = activation.scale or _scale_for(net, _largest(net, values, activation, like), activation)
    codes = net.binary("DIV", values, factor)
    if activation.is_integer:
        codes = _clip(net, net.add("unary", codes, trt.UnaryOperation.ROUND), *activation.bounds)
    else:
        codes = _pair(net, codes, activation, 1.0, width)
    values = net.multiply(codes, factor)
    if isinstance(activation.span, int):
        values = net.resize_columns(net.reshape(values, -1, padded), width)
    if activation.outliers:
        largest = net.reduce("MAX", _abs(net, original), [0])
        values = net.add("select", net.binary("LESS", largest, activation.outliers), values, original)
    return net.cast(values, x.dtype)


def blocks(net: Net, x: ITensor, activation: ActivationQuant, global_scale: float) -> ITensor:
    """NVFP4 or MX. Takes rank 2 or 3, with a static last axis of two or more whole blocks."""
    axis, element = len(x.shape) - 1, trt.fp8 if activation.format == "mxfp8" else trt.fp4
    if activation.format != "nvfp4":
        # Without the barrier, TensorRT-RTX 1.6 emits one more distinct kernel for a dynamic length.
        codes = net.add("dynamic_quantize", net.barrier(x), axis, activation.block, element, trt.e8m0)
        return net.dequantize(codes, net.last.get_output(1), x.dtype, axis=axis)
    outer = net.floats(global_scale)
    values, divisor = _before_quantize(net, x, global_scale, outer)
    codes = net.add("dynamic_quantize", values, axis, activation.block, element, trt.fp8)
    net.last.set_input(1, divisor)
    scales = net.dequantize(net.last.get_output(1), outer)
    return net.cast(net.dequantize(codes, scales, axis=axis), x.dtype)


def _pair(net: Net, x: ITensor, activation: ActivationQuant, scale: float, columns: int) -> ITensor:
    """TensorRT's own quantize and dequantize. A format with blocks takes a matrix, and gives ``columns``."""
    if block := activation.block:
        # Two blocks at least: TensorRT takes a single block scale for a malformed per-tensor one.
        padded = net.resize_columns(x, max(2, -(-x.shape[-1] // block)) * block)
        return net.resize_columns(blocks(net, padded, activation, scale), columns)
    dtype: DataType = x.dtype
    if activation.bounds != INT8_RANGE:
        x = _clip(net, net.cast(x, trt.float32), *(bound * scale for bound in activation.bounds))
    constant = net.floats(scale)
    element = trt.int8 if activation.is_integer else trt.fp8
    return net.dequantize(
        net.add("quantize", *_before_quantize(net, x, scale, constant), element), constant, dtype
    )


def _before_quantize(net: Net, x: ITensor, scale: float, constant: ITensor) -> tuple[ITensor, ITensor]:
    """A quantize layer's input and scale. For a kernel that layers can share, the division comes first."""
    if not net.shares_kernels or scale == 1 or x.shape[-1] == -1:
        return x, constant
    divisor = net.floats(torch.full((x.shape[-1],), scale), *[1] * (len(x.shape) - 1), x.shape[-1])
    return net.binary("DIV", net.cast(x, trt.float32), divisor), net.floats(1.0)


def _scale_for(net: Net, largest: ITensor, activation: ActivationQuant) -> ITensor:
    return net.binary("MAX", net.binary("DIV", largest, activation.largest), LEAST_SCALE)


def _largest(net: Net, values: ITensor, activation: ActivationQuant, like: ITensor | None) -> ITensor:
    sizes, rank = _abs(net, values), len(values.shape)
    if activation.outliers:
        sizes = net.add(
            "select", net.binary("LESS", sizes, activation.outliers), sizes, net.floats(0.0, 1, 1)
        )
    largest = net.reduce("MAX", sizes, range(rank) if activation.span == "tensor" else [rank - 1])
    if like is None or activation.span != "row" or len(axes := activation.shared_axes(len(like.shape))) == 1:
        return largest
    by_row = net.unflatten_rows(largest, like, 1)
    # The second maximum only broadcasts the first back to each row.
    return net.reshape(net.binary("MAX", by_row, net.reduce("MAX", by_row, axes)), -1, 1)


def _abs(net: Net, x: ITensor) -> ITensor:
    return net.add("unary", x, trt.UnaryOperation.ABS)


def _clip(net: Net, x: ITensor, low: float, high: float) -> ITensor:
    return net.binary("MIN", net.binary("MAX", x, low), high)
