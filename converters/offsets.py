"""Zero points and offsets for the fused integer lowerings, since TensorRT's dequantize takes none.

``x @ (w + o).T`` is ``x @ w.T`` plus the sums of x over each group times ``o``: a second, small matmul.
"""

import torch
from torch import Tensor

from trtquant.converters.net import ITensor, Net
from trtquant.formats import QuantizedWeight
from trtquant.planning import Use


def leftover(weight: QuantizedWeight) -> Tensor | None:
    """float32 ``[rows, groups]``, or None if it is all zeros."""
    if weight.is_symmetric:
        return None
    scales = weight.decoded_scales()
    values = torch.zeros(weight.scale_count, device=scales.device, dtype=torch.float32)
    if weight.zero_points is not None:
        values -= weight.zero_points * scales
    if weight.offset is not None:
        values += weight.offset
    return (
        values.expand(max(weight.shape[0], len(values))).view(weight.shape[0], -1) if values.any() else None
    )


def nbytes(weight: QuantizedWeight, use: Use) -> int:
    values = leftover(weight)
    return 0 if values is None else values.numel() * use.dtype.itemsize


def product(net: Net, x: ITensor, values: Tensor, dtype: torch.dtype) -> ITensor:
    """Means and not sums, which could overflow float16. The group's size moves to the constant."""
    (rows, groups), width = values.shape, x.shape[-1]
    means = net.reduce("AVG", net.reshape(x, -1, groups, width // groups), [2], keep=False)
    return net.times_transposed(
        means, net.constant((values * (width // groups)).to(dtype), x.dtype, (rows, groups))
    )


def overflow(weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    values = leftover(weight)
    return values is not None and bool(
        values.abs().max() * (weight.row // values.shape[1]) > torch.finfo(dtype).max
    )
