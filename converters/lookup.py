"""Any weight on any GPU: the codes index a table, and plain layers apply the scales."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.backend.torch_trt import trt
from trtquant.converters.net import DataType, ITensor, Net
from trtquant.formats import ActivationQuant, QuantizedWeight
from trtquant.formats.packing import unpack_nibbles
from trtquant.target import Target


class Lookup:
    """Exact and packed in the plan, but a kernel decodes the weight to scratch memory on every run."""

    name = "lookup"

    def refusal(self, weight: QuantizedWeight, inputs: ActivationQuant | None, target: Target) -> str | None:
        if weight.element.bits == 4 and not target.has_int4:
            return f"needs INT4, which {target} lacks"
        return _whole_bytes(weight)

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        return net.cast(self._decode(net, weight, weight.stored_shape), dtype)

    def _decode(self, net: Net, weight: QuantizedWeight, shape: tuple[int, ...]) -> ITensor:
        """In float32, as the source libraries decode."""
        if isinstance(weight.scales, Tensor):
            scales = net.floats(weight.scales, weight.blocks, 1)
        else:
            scales = self._decode(net, weight.scales, (weight.blocks, 1))
        values = net.multiply(self._values(net, weight), scales)
        if weight.offset is not None:
            values = net.plus(values, net.floats(weight.offset, 1, 1))
        if weight.count % weight.block:
            values = net.resize_columns(net.reshape(values, 1, weight.blocks * weight.block), weight.count)
        return net.reshape(values, *shape)

    def _values(self, net: Net, weight: QuantizedWeight) -> ITensor:
        return _look_up(net, weight, weight.low_first_codes(), weight.code_values())


class ByteLookup(Lookup):
    """For a GPU with no INT4: each byte picks all of its codes' values from a table of 256 rows."""

    name = "byte_lookup"

    def refusal(self, weight: QuantizedWeight, inputs: ActivationQuant | None, target: Target) -> str | None:
        return _whole_bytes(weight)

    def _values(self, net: Net, weight: QuantizedWeight) -> ITensor:
        table = weight.code_values().cpu()
        if weight.element.bits == 4:
            table = table[unpack_nibbles(torch.arange(256).view(256, 1), high_first=weight.high_first)]
        return net.reshape(_look_up(net, weight, weight.codes, table), weight.blocks, weight.block)


def _whole_bytes(weight: QuantizedWeight) -> str | None:
    if weight.block * weight.element.bits % 8:
        return f"needs blocks of whole bytes, got {weight.block} codes of {weight.element.bits} bits"
    return None


def _look_up(net: Net, weight: QuantizedWeight, data: Tensor, table: Tensor) -> ITensor:
    """A row of table entries for each block, with a short last block filled up.

    TensorRT has no unsigned codes, and only a dequantize layer may read an INT4 constant. So the bytes
    are read as signed numbers under a scale of 1, and the table is rotated to match.
    """
    block_bytes, half = weight.block * weight.element.bits // 8, len(table) // 2
    if missing := weight.blocks * block_bytes - data.numel():
        data = pad(data, (0, missing))
    dtype, per_block = (trt.int4, 2 * block_bytes) if len(table) == 16 else (trt.int8, block_bytes)
    codes = net.constant(data, dtype, (weight.blocks, per_block))
    signed = net.cast(net.dequantize(codes, net.floats(1.0)), trt.int32)
    index = net.plus(signed, net.constant(torch.tensor([half], dtype=torch.int32), trt.int32, (1, 1)))
    return net.add("gather", net.floats(table.roll(half, 0), *table.shape), index, 0)
