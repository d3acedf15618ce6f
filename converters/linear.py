"""The layers of one quantized product, and of a weight that something else reads."""

import functools

import torch
from torch import Tensor

from trtquant.backend.torch_trt import trt
from trtquant.converters import activations, headroom, offsets
from trtquant.converters.fp4 import Fp4Matmul
from trtquant.converters.int8 import Int8WeightMatmul
from trtquant.converters.lowering import has_row_scales
from trtquant.converters.lowerings import BY_NAME
from trtquant.converters.net import TORCH_FLOATS, DataType, ITensor, Net
from trtquant.formats import QuantizedLayer, QuantizedWeight
from trtquant.formats.layer import hadamard
from trtquant.planning import PlannedLayer, kept, layer_tag

_LONGEST_CHAIN = 6


def emit_weight(net: Net, planned: PlannedLayer, dtype: DataType) -> ITensor:
    """The weight as the model's code sees it."""
    layer, weight = planned.layer, planned.layer.weight
    net.metadata = layer_tag(layer.name)
    values = _decoded(net, planned, weight, dtype)
    if not (weight.padding or layer.transforms_input):
        return values
    columns = weight.stored_shape[-1]
    rows = net.resize_columns(net.reshape(values, weight.count // columns, columns), weight.shape[-1])
    rows = _rotated(net, rows, layer)
    if layer.order is not None:
        rows = _columns(net, rows, layer.order.argsort())
    return net.reshape(_multiplied(net, rows, layer), *weight.shape)


def emit_linear(
    net: Net, x: ITensor, planned: PlannedLayer, bias: Tensor | ITensor | None, *, is_result: bool
) -> ITensor:
    layer, lowering = planned.layer, BY_NAME[planned.lowering]
    weight, x = layer.weight, _own_copy(net, x) if lowering.decodes else x
    has_large_bias = x.dtype == trt.float16 and headroom.can_cancel_overflow(bias)
    dtype = trt.float32 if has_large_bias and _reads_codes(planned) else x.dtype
    # Q, K and V quantize their input once. The builder would otherwise rearrange its scales for each.
    own = layer.name if layer.transforms_input or layer.weight_rounding else None
    key = own, planned.lowering, planned.activation, weight.shape[-1], weight.padding, dtype
    rows, factors = net.once(x, key, lambda: _left_operand(net, x, planned, dtype))
    terms, leftover = lowering.terms(weight, TORCH_FLOATS[rows.dtype]), lowering.leftover(weight)
    if rows.dtype == trt.float16 and (len(terms) > 1 or leftover is not None or has_large_bias):
        is_sum = len(terms) > 1 or leftover is not None
        rows, factor = headroom.shrunk(net, rows, terms, leftover) if is_sum else headroom.halved(net, rows)
        factors = [*factors, factor]
    if planned.lowering == Int8WeightMatmul.name and len(x.shape) > 2 and planned.activation is None:
        rows = net.barrier(rows)  # Moved to rank 3, the matmul would not fuse.
    ones, outputs = [1] * (len(rows.shape) - 2), weight.shape[0]
    y = functools.reduce(net.plus, [_product(net, rows, planned, term) for term in terms])
    if leftover is not None:
        y = net.plus(y, offsets.product(net, rows, leftover, TORCH_FLOATS[x.dtype]))
    y = functools.reduce(net.multiply, factors, net.cast(y, trt.float32) if factors else y)
    y = y if has_large_bias else net.cast(y, x.dtype)
    if planned.lowering == Fp4Matmul.name:
        # With a later slice or transpose moved into it, TensorRT-RTX 1.6 decodes the weight or fails.
        y = net.barrier(y)
    if bias is not None:
        y = net.plus(y, net.cast(net.reshape(net.tensor(bias), *ones, 1, outputs), y.dtype))
    elif is_result and not (lowering.narrow or lowering.decodes) and len(x.shape) > 2 and -1 in x.shape:
        y = net.barrier(y)  # Writing straight into such an output, as a head does, the matmul would not fuse.
    y = net.cast(y, x.dtype)
    return y if ones else net.unflatten_rows(y, x, outputs)


def _product(net: Net, rows: ITensor, planned: PlannedLayer, weight: QuantizedWeight) -> ITensor:
    ones, tag = [1] * (len(rows.shape) - 2), layer_tag(planned.layer.name)
    net.metadata = tag  # So that the log shows which kernel decodes the weight, if one does.
    matrix = net.reshape(_decoded(net, planned, weight, rows.dtype), *ones, *weight.stored_shape)
    net.metadata = ""
    if net.settings.use_fp32_acc and rows.dtype == trt.float16:
        rows, matrix = net.cast(rows, trt.float32), net.cast(matrix, trt.float32)
    return net.times_transposed(rows, matrix, metadata=tag)


def _own_copy(net: Net, x: ITensor) -> ITensor:
    """The builder joins products that read one tensor, and would decode all their weights at once.

    Barriers share a kernel, but the builder's memory doubles with each one in a row.
    """
    copies: list[ITensor] = net.once(x, "copies", list)
    link = net.barrier if len(copies) % _LONGEST_CHAIN else net.copy
    copies.append(link(copies[-1]) if copies else x)
    return copies[-1]


def _decoded(net: Net, planned: PlannedLayer, weight: QuantizedWeight, dtype: DataType) -> ITensor:
    values = BY_NAME[planned.lowering].emit(net, weight, dtype)
    rounding = kept(planned.layer.weight_rounding, planned.target)
    return values if rounding is None else activations.standalone(net, values, rounding, None, None)


def _reads_codes(planned: PlannedLayer) -> bool:
    """Whether the matmul reads the input's codes. W4A8's does, once a kernel has decoded its weight."""
    activation, rounding = planned.activation, kept(planned.layer.weight_rounding, planned.target)
    is_w4a8 = rounding and activation and has_row_scales(activation, "fp8") and activation.scale
    return BY_NAME[planned.lowering].narrow or bool(is_w4a8)


def _left_operand(
    net: Net, x: ITensor, planned: PlannedLayer, dtype: DataType
) -> tuple[ITensor, list[ITensor | float]]:
    """The quantized input, as a rule a matrix, and factors for the product if its scale is left out.

    Its width comes from the weight, and so is static. ``dtype`` is what its codes are dequantized to.
    """
    layer, activation = planned.layer, planned.activation
    features, stored, shape = layer.weight.shape[-1], layer.weight.stored_shape[-1], tuple(x.shape)
    is_plain_fp4 = planned.lowering == Fp4Matmul.name and not layer.transforms_input and features == stored
    if is_plain_fp4 and activation and activation.scale and shape[2:] == (stored,) and -1 in shape:
        # Flattening would cost a kernel.
        return activations.blocks(net, net.cast(x, dtype), activation, activation.scale), []
    rows = _multiplied(net, net.reshape(x, -1, features), layer)
    rows = _rotated(net, rows if layer.order is None else _columns(net, rows, layer.order), layer)
    if activation is None:
        return net.resize_columns(rows, stored), []
    if _reads_codes(planned):
        rows = rows if activation.block else net.resize_columns(rows, stored)
        return activations.for_narrow_matmul(net, net.cast(rows, dtype), activation, stored, x)
    rows = net.resize_columns(activations.rounded(net, rows, activation, None, x), stored)
    return (rows if activation.is_integer or BY_NAME[planned.lowering].decodes else _as_floats(net, rows)), []


def _as_floats(net: Net, rows: ITensor) -> ITensor:
    """Hides the dequantize layer that they came from: one in blocks by the barrier, others by the product.

    TensorRT-RTX 1.6 would fuse it with the weight's, and fail since the two are of different kinds.
    """
    ones = net.spread(torch.ones(rows.shape[1]), rows.dtype, 1, rows.shape[1])
    return net.multiply(net.barrier(rows), ones)


def _multiplied(net: Net, rows: ITensor, layer: QuantizedLayer) -> ITensor:
    if layer.multiplier is None:
        return rows
    dtype = rows.dtype if layer.multiplier.dtype == TORCH_FLOATS[rows.dtype] else trt.float32
    factors = net.spread(layer.multiplier, dtype, 1, rows.shape[1])
    return net.cast(net.multiply(net.cast(rows, dtype), factors), rows.dtype)


def _columns(net: Net, rows: ITensor, order: torch.Tensor) -> ITensor:
    return net.add("gather", rows, net.constant(order.int(), trt.int32, order.shape), 1)


def _rotated(net: Net, rows: ITensor, layer: QuantizedLayer) -> ITensor:
    if not (size := layer.rotation):
        return rows
    matrix = net.constant(hadamard(size).to(TORCH_FLOATS[rows.dtype]), rows.dtype, (size, size))
    return net.reshape(
        net.times_transposed(net.reshape(rows, -1, size), matrix, metadata=""), -1, rows.shape[1]
    )
