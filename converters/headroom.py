"""Keeps the parts of a float16 product from overflowing where their sum does not.

A product with offsets, in several planes or with a bias is a sum of parts that may cancel. PyTorch adds them
in float32, but a matmul that decodes its weight fuses only if it gives the weight's own type. So the input is
scaled down before the matmuls, and their sum is scaled up again in float32.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trtquant.backend.torch_trt import trt
from trtquant.converters.net import ITensor, Net
from trtquant.formats import QuantizedWeight

_ROOM = torch.finfo(torch.float16).max / 2
_HARMLESS_BIAS = 16
"""Half of float16's last step: a smaller bias brings no product back into range."""


def can_cancel_overflow(bias: Tensor | ITensor | None) -> bool:
    """Of a constant bias. One that the graph computes is added as any other op of the graph would add it."""
    return isinstance(bias, Tensor) and bool(bias.abs().max() >= _HARMLESS_BIAS)


def halved(net: Net, rows: ITensor) -> tuple[ITensor, float]:
    """The input and the factor for its product. No bias cancels more than float16's whole range."""
    half = net.spread(torch.full((rows.shape[1],), 0.5), rows.dtype, 1, rows.shape[1])
    return net.multiply(rows, half), 2.0


def shrunk(
    net: Net, rows: ITensor, terms: Sequence[QuantizedWeight], offsets: Tensor | None
) -> tuple[ITensor, ITensor]:
    """The input and the factor for each row of its product, which is 1 for a row that cannot overflow."""
    gain = sum(_gain(term.decoded_scales() * 2 ** (term.element.bits - 1), term) for term in terms)
    gain += 0 if offsets is None else _gain(offsets, terms[0])
    # A power of 4, so that layers which read one input are likely to share these layers too.
    limit = 4.0 ** math.floor(math.log(_ROOM / max(gain, 1), 4))

    def shrink() -> tuple[ITensor, ITensor]:
        values = net.cast(net.copy(rows) if net.shares_kernels else rows, trt.float32)
        excess = net.multiply(net.add("unary", values, trt.UnaryOperation.ABS), 1 / limit)
        factors = net.reduce("MAX", net.binary("MAX", excess, 1.0), [1])
        return net.cast(net.binary("DIV", values, factors), rows.dtype), factors

    return net.once(rows, ("shrunk", limit), shrink)


def _gain(peaks: Tensor, weight: QuantizedWeight) -> float:
    """The most that a product can be for inputs up to 1, given the greatest value in each block."""
    by_row = peaks.abs().reshape(min(weight.shape[0], peaks.numel()), -1)
    return float(by_row.mean(1).max()) * weight.row
