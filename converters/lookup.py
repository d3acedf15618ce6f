"""Any weight on any GPU: the codes become numbers, and plain layers apply the scales."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.backend.torch_trt import trt
from trtquant.converters.lowering import Lowering
from trtquant.converters.net import TORCH_FLOATS, DataType, ITensor, Net
from trtquant.formats import Element, QuantizedWeight
from trtquant.formats.packing import unpack
from trtquant.planning import Cost, Use

_VECTOR = 16


class Lookup(Lowering):
    """The codes index a table. Exact and packed in the plan, but a kernel decodes the weight on every run."""

    name = "lookup"
    decodes = True

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        if weight.element.bits == 4 and not use.target.has_int4:
            return f"needs INT4, which {use.target} lacks"
        return "needs 4- or 8-bit codes" if weight.element.bits == 2 else None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        arithmetic = dtype if _stays_narrow(weight, TORCH_FLOATS[dtype]) else trt.float32
        return net.cast(self._decode(net, weight, weight.stored_shape, arithmetic), dtype)

    def cost(self, weight: QuantizedWeight, use: Use) -> Cost:
        floats = [part for part in (weight.scales, weight.offset) if isinstance(part, Tensor)]
        widening = sum(4 * part.numel() - part.nbytes for part in floats)
        return Cost(weight.nbytes + (0 if _stays_narrow(weight, use.dtype) else widening))

    def takes_codes_as_they_are(self, weight: QuantizedWeight) -> bool:
        return weight.element is not Element.INT4 or weight.has_tensorrt_codes

    def _decode(self, net: Net, weight: QuantizedWeight, shape: tuple[int, ...], dtype: DataType) -> ITensor:
        grid, per_block = weight.grid, weight.scale_grid
        if weight.blocks == 1:  # In rows, so that its one scale can go in as a vector.
            grid = (weight.block // (width := math.gcd(weight.block, _VECTOR)), width)

        def spread(values: Tensor) -> ITensor:
            """A kernel that has a single number of its own is stored once for each layer."""
            if values.numel() > 1 or not values.is_floating_point():
                return net.spread(values, dtype, *per_block)
            shape = min(
                per_block, (*[1] * (len(grid) - 1), grid[-1]), key=lambda s: (max(s) == 1, math.prod(s))
            )
            return net.spread(values.expand(shape), dtype, *shape)

        if isinstance(weight.scales, Tensor):
            scales = spread(weight.scales)
        else:
            scales = self._decode(net, weight.scales, per_block, dtype)
        values, filled = net.cast(self._values(net, weight), dtype), weight.blocks * weight.block
        if math.prod(values.shape) != filled:
            values = net.span(values, 0, filled)
        values = net.reshape(values, *grid)
        if weight.zero_points is not None:
            values = net.binary("SUB", values, spread(weight.zero_points))
        values = net.multiply(values, scales)
        if weight.offset is not None:
            values = net.plus(values, spread(weight.offset))
        if filled != weight.count - weight.skip:
            values = net.span(values, weight.skip, weight.count - weight.skip)
        return net.reshape(values, *shape)

    def _values(self, net: Net, weight: QuantizedWeight) -> ITensor:
        values = _look_up(net, _signed(net, weight, weight.codes, weight.element.bits), weight.code_values())
        if not weight.high_first:
            return values
        # Swapping each pair here spares the build a swapped copy of every weight.
        pairs = net.reshape(values, *values.shape[:-1], values.shape[-1] // 2, 2)
        return net.add("slice", pairs, (0, 0, 1), pairs.shape, (1, 1, -1))


class IntDequantize(Lookup):
    """Integer codes need no table."""

    name = "int_dequantize"

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        if weight.element not in (Element.INT4, Element.INT8):
            return f"needs int4 or int8 codes, got {weight.element}"
        return super().refusal(weight, use)

    def cost(self, weight: QuantizedWeight, use: Use) -> Cost:
        if use.reader == "convolution" and use.inputs is not None and use.inputs.is_integer:
            note = "TensorRT has no integer convolution for it, so the rounded values meet as floats."
            return Cost(super().cost(weight, use).nbytes, note=note)
        return super().cost(weight, use)

    def _values(self, net: Net, weight: QuantizedWeight) -> ITensor:
        if weight.element not in (Element.INT4, Element.INT8):  # Nested scales.
            return super()._values(net, weight)
        return _signed(net, weight, weight.tensorrt_codes(), weight.element.bits)


class ByteLookup(Lookup):
    """For INT2, and for a GPU with no INT4: each byte picks its codes' values from a table of 256 rows."""

    name = "byte_lookup"

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        return None

    def _values(self, net: Net, weight: QuantizedWeight) -> ITensor:
        codes = unpack(torch.arange(256).view(256, 1), weight.element.bits, high_first=weight.high_first)
        return _look_up(
            net, _signed(net, weight, weight.codes, 8), weight.code_values().cpu()[codes].squeeze(1)
        )


def _stays_narrow(weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    """Whether to decode in the weight's own type and not in float32, to which the builder widens scales.

    Integer codes are exact in it, so the values are those that the source computes in that type.
    """
    floats = (weight.scales,) if weight.offset is None else (weight.scales, weight.offset)
    is_integer = weight.element in (Element.INT2, Element.INT4, Element.INT8)
    return is_integer and all(isinstance(part, Tensor) and part.dtype == dtype for part in floats)


def _signed(net: Net, weight: QuantizedWeight, data: Tensor, bits: int) -> ITensor:
    """The bytes as signed numbers of this width, with a short last block filled up.

    TensorRT has no unsigned codes, and only a dequantize layer may read an INT4 constant.
    """
    block_bits = weight.block * weight.element.bits
    nbytes = -(-weight.blocks * block_bits // 8)
    data = pad(data, (0, nbytes - data.numel())) if nbytes > data.numel() else data
    rows = 1 if block_bits % 8 else weight.blocks
    codes = net.constant(data, trt.int4 if bits == 4 else trt.int8, (rows, nbytes * 8 // bits // rows))
    return net.dequantize(codes, net.floats(1.0))


def _look_up(net: Net, signed: ITensor, table: Tensor) -> ITensor:
    """The table is for unsigned codes, so it is rotated."""
    half = len(table) // 2
    shift = net.constant(torch.tensor([half], dtype=torch.int32), trt.int32, (1, 1))
    index = net.plus(net.cast(signed, trt.int32), shift)
    return net.add("gather", net.floats(table.roll(half, 0), *table.shape), index, 0)
