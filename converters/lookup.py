"""Any weight on any GPU: the codes index a table, and plain layers apply the scales."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.backend.torch_trt import trt
from trtquant.converters.net import DataType, ITensor, Net
from trtquant.formats import ActivationQuant, QuantizedWeight
from trtquant.target import Target


class Lookup:
    """Exact and packed in the plan, but a kernel decodes the weight to scratch memory on every run."""

    name = "lookup"

    def refusal(self, weight: QuantizedWeight, inputs: ActivationQuant | None, target: Target) -> str | None:
        if weight.element.bits == 4 and weight.block % 2:
            return f"needs blocks of whole bytes, got {weight.block} 4-bit codes"
        return None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        return net.cast(_decode(net, weight, weight.stored_shape), dtype)


def _decode(net: Net, weight: QuantizedWeight, shape: tuple[int, ...]) -> ITensor:
    """In float32, as the source libraries decode."""
    if isinstance(weight.scales, Tensor):
        scales = net.floats(weight.scales, weight.blocks, 1)
    else:
        scales = _decode(net, weight.scales, (weight.blocks, 1))
    values = net.multiply(_look_up(net, weight), scales)
    if weight.offset is not None:
        values = net.plus(values, net.floats(weight.offset, 1, 1))
    if weight.count % weight.block:
        values = net.resize_columns(net.reshape(values, 1, weight.blocks * weight.block), weight.count)
    return net.reshape(values, *shape)


def _look_up(net: Net, weight: QuantizedWeight) -> ITensor:
    """``[blocks, block]`` table values, with a short last block filled up.

    TensorRT has no unsigned codes, and only a dequantize layer may read an INT4 constant. So the bytes
    are read as signed numbers under a scale of 1, and the table is rotated to match.
    """
    bits, half = weight.element.bits, 2 ** (weight.element.bits - 1)
    data = weight.low_first_codes()
    if missing := weight.blocks * weight.block * bits // 8 - data.numel():
        data = pad(data, (0, missing))
    codes = net.constant(data, trt.int4 if bits == 4 else trt.int8, (weight.blocks, weight.block))
    signed = net.cast(net.dequantize(codes, net.floats(1.0)), trt.int32)
    index = net.plus(signed, net.constant(torch.tensor([half], dtype=torch.int32), trt.int32, (1, 1)))
    return net.add("gather", net.floats(weight.code_values().roll(half), 2 * half), index, 0)
