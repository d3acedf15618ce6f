"""INT4 weights that a float matmul decodes as it goes."""

import torch
from torch import Tensor

from trtquant.backend.torch_trt import trt
from trtquant.converters import offsets
from trtquant.converters.lowering import Lowering
from trtquant.converters.net import TORCH_FLOATS, DataType, ITensor, Net
from trtquant.formats import Element, QuantizedWeight
from trtquant.formats.zero_scales import with_positive_scales
from trtquant.planning import Cost, Use


class Int4Matmul(Lowering):
    """It fuses only with scales of the matmul's own type, so float32 scales are rounded to that."""

    name = "int4_matmul"

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        if weight.element is not Element.INT4:
            return f"needs int4 codes, got {weight.element}"
        if not use.target.has_int4:
            return f"needs INT4, which {use.target} lacks"
        if use.reader != "linear" or use.rounded:
            return "needs a linear layer whose weight is not quantized again"
        in_rows = weight.blocks == 1 or not weight.row % weight.block
        if not in_rows or weight.skip or weight.tile[0] > 1 or weight.shape[0] % 2 or _block(weight) % 16:
            return "needs an even number of rows, each of whole blocks of a multiple of 16"
        if (weight.decoded_scales() < 0).any():
            return "needs scales that are not negative"
        # Rounding the scales may change the weight no more than holding it in that type does.
        fits = scale_error(weight, use.dtype) <= torch.finfo(use.dtype).eps / 2
        return (
            None
            if fits and not offsets.overflow(weight, use.dtype)
            else f"needs scales that {use.dtype} can hold"
        )

    def emit(self, net: Net, weight: QuantizedWeight, dtype: DataType) -> ITensor:
        weight = with_positive_scales(weight, TORCH_FLOATS[dtype])
        grid = _scales(weight).to(TORCH_FLOATS[dtype])
        codes = net.constant(weight.codes, trt.int4, weight.stored_shape)
        return net.dequantize(codes, net.constant(grid, dtype, grid.shape), dtype, axis=1)

    def leftover(self, weight: QuantizedWeight) -> Tensor | None:
        return offsets.leftover(weight)

    def cost(self, weight: QuantizedWeight, use: Use) -> Cost:
        nbytes = (
            weight.codes.nbytes + _scales(weight).numel() * use.dtype.itemsize + offsets.nbytes(weight, use)
        )
        return Cost(nbytes, scale_error(weight, use.dtype))


def _block(weight: QuantizedWeight) -> int:
    """The builder fuses only where a row has more than one block, so a whole row counts as two."""
    return weight.block if weight.block < weight.row else weight.row // 2 if weight.row % 2 == 0 else 1


def _scales(weight: QuantizedWeight) -> Tensor:
    rows, across = weight.shape[0], weight.row // _block(weight)
    return weight.decoded_scales().view(min(rows, weight.blocks), -1).expand(rows, across).clone()


def scale_error(weight: QuantizedWeight, dtype: torch.dtype) -> float:
    """The relative L2 change of the scales, and so about that of the weight."""
    exact = weight.decoded_scales().double()
    return float((exact.to(dtype).double() - exact).norm() / exact.norm()) if exact.any() else 0.0
