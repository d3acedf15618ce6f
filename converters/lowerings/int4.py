"""The lowering for INT4 weights: a float matmul whose kernel dequantizes the weight as it reads it."""

import torch
from torch import Tensor

from trtquant.backend.torch_trt import trt
from trtquant.converters.lowerings import offsets
from trtquant.converters.lowerings.base import Lowering
from trtquant.converters.net import TORCH_FLOATS, DataType, ITensor, Net
from trtquant.formats import Element, QuantizedWeight
from trtquant.formats.zero_scales import with_positive_scales
from trtquant.ops.planning import Cost, Use


class Int4Matmul(Lowering):
    """The builder fuses this only if the scales have the matmul's type, so we round them to that type."""

    name = "int4_matmul"

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        if weight.element is not Element.INT4:
            return f"needs int4 codes, got {weight.element}"
        if not use.target.has_int4:
            return f"needs INT4, which {use.target} lacks"
        if use.consumer != "linear" or use.rounded:
            return "needs a linear layer whose weight is not quantized again"
        in_rows = weight.blocks == 1 or not weight.row % weight.block
        if not in_rows or weight.skip or weight.tile[0] > 1 or weight.shape[0] % 2 or _block(weight) % 16:
            return "needs an even number of rows, each of whole blocks of a multiple of 16"
        if (weight.decoded_scales() < 0).any():
            return "needs scales that are not negative"
        # Rounding the scales must not change the weight more than storing the weight in that type would.
        fits = scale_error(weight, use.dtype) <= torch.finfo(use.dtype).eps / 2
        if not fits or offsets.overflow(weight, use.dtype):
            return f"needs scales that {use.dtype} can hold"
        return None

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        weight = with_positive_scales(weight, TORCH_FLOATS[dtype])
        grid = _scales(weight).to(TORCH_FLOATS[dtype])
        codes = net.constant(weight.codes, trt.int4, weight.stored_shape)
        return net.dequantize(codes, net.constant(grid, dtype, grid.shape), dtype, axis=1)

    def leftover(self, weight: QuantizedWeight) -> Tensor | None:
        return offsets.leftover(weight)

    def cost(self, weight: QuantizedWeight, use: Use) -> Cost:
        nbytes = weight.codes.nbytes + _scales(weight).numel() * use.dtype.itemsize
        return Cost(nbytes + offsets.nbytes(weight, use), scale_error(weight, use.dtype))


def _block(weight: QuantizedWeight) -> int:
    """The block size for TensorRT. It fuses only rows of several blocks, so a row-wide block is halved."""
    return weight.block if weight.block < weight.row else weight.row // 2 if weight.row % 2 == 0 else 1


def _scales(weight: QuantizedWeight) -> Tensor:
    rows, across = weight.shape[0], weight.row // _block(weight)
    return weight.decoded_scales().view(min(rows, weight.blocks), -1).expand(rows, across).clone()


def scale_error(weight: QuantizedWeight, dtype: torch.dtype) -> float:
    """The relative L2 error of the scales when rounded to ``dtype``, which is about the weight's error."""
    exact = weight.decoded_scales().double()
    return float((exact.to(dtype).double() - exact).norm() / exact.norm()) if exact.any() else 0.0
