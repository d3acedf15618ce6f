"""Simulates the quantize and dequantize layers, with the arithmetic that TensorRT documents.

The builder silently accepts a wrong axis, so the shapes of the scales are checked here.
"""

import ml_dtypes
import torch
from torch import Tensor

from trtquant.network.layers import Dims
from trtquant.network.values import NARROW_TYPES, TORCH_TYPES, Data, Narrow, only, require

_RANGES = {"FP8": (-448.0, 448.0), "FP4": (-6.0, 6.0), "INT8": (-128.0, 127.0), "INT4": (-8.0, 7.0)}


def to_codes(x: Tensor, dtype: str) -> Data:
    """Saturates, and rounds to the nearest code with ties to even."""
    only("to_type", dtype, *_RANGES)
    x = x.clamp(*_RANGES[dtype])
    if dtype == "INT8":
        return x.round().to(torch.int8)
    if dtype == "INT4":
        return Narrow(dtype, x.round())
    # Adding and then subtracting a large number, whose last bit equals the format's step at x, makes
    # float32's own rounding do the work.
    info = ml_dtypes.finfo(NARROW_TYPES[dtype])
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=float(info.smallest_normal))
    shift = binade.mul_(1.5 * 2.0 ** (23 - info.nmant))
    return Narrow(dtype, x.add_(shift).sub_(shift))


def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int,
    block_shape: Dims | None,
    to_type: str,
) -> Data:
    require(zero_point is None or not zero_point.any(), "its zero points must be 0")
    require(x.is_floating_point(), "its input must be a float")
    require((scale > 0).all(), "its scales must be positive")
    blocks, scales = _align(x.float(), scale, axis, block_shape)
    return to_codes((blocks / scales).reshape(x.shape), to_type)


def dequantize(
    codes: Data,
    scale: Data,
    zero_point: Tensor | None = None,
    *,
    axis: int,
    block_shape: Dims | None,
    to_type: str,
) -> Tensor:
    require(zero_point is None or not zero_point.any(), "its zero points must be 0")
    if isinstance(scale, Narrow):
        require(scale.dtype == "E8M0", "its scales must be floats or E8M0")
        scale = scale.numbers
    require(isinstance(codes, Narrow) or codes.dtype == torch.int8, "its input must be quantized")
    # A dynamic quantize layer gives a block of zeros an FP8 scale of 0, which TensorRT accepts at run time.
    may_be_dynamic = isinstance(codes, Narrow) and codes.dtype == "FP4" and scale.ndim > 1
    require(not (scale < 0 if may_be_dynamic else scale <= 0).any(), "its scales must be positive")
    numbers = codes.numbers if isinstance(codes, Narrow) else codes.float()
    blocks, scales = _align(numbers, scale, axis, block_shape)
    return (blocks * scales).reshape(codes.shape).to(TORCH_TYPES[to_type])


def dynamic_quantize(
    x: Tensor,
    global_scale: Tensor | None = None,
    *,
    axis: int,
    block_size: int,
    block_shape: Dims | None,
    to_type: str,
    scale_type: str,
) -> tuple[Data, Data]:
    """Each block's scale maps its largest magnitude to the largest value of ``to_type``.

    An FP8 scale is itself quantized, under the global scale. An E8M0 scale is rounded up to a power of two.
    """
    known = (("FP4", "FP8", 16), ("FP4", "E8M0", 32), ("FP8", "E8M0", 32))
    only("to_type, scale_type, block_size", (to_type, scale_type, block_size), *known)
    only("block_shape", block_shape or None, None)
    axis %= x.ndim
    require(
        x.ndim in (2, 3) and axis >= x.ndim - 2, "it needs one of the last two axes of a 2-D or 3-D tensor"
    )
    require(x.shape[axis] % block_size == 0, f"its axis of {x.shape[axis]} is not a multiple of {block_size}")
    require(
        (global_scale is None) == (scale_type == "E8M0"),
        "FP8 scales need a global scale, and E8M0 scales must not have one",
    )
    outer = torch.ones(()) if global_scale is None else global_scale.float()
    require(outer.numel() == 1 and outer > 0, "its global scale must be one positive number")
    outer, blocks = outer.reshape(()), x.float().unflatten(axis, (-1, block_size))
    needed = blocks.abs().amax(axis + 1) / (float(ml_dtypes.finfo(NARROW_TYPES[to_type]).max) * outer)
    if scale_type == "E8M0":
        scales: Data = Narrow(scale_type, needed.double().log2().ceil().clamp(-127, 127).exp2().float())
    else:
        scales = to_codes(needed, scale_type)
    assert isinstance(scales, Narrow)
    step = (scales.numbers * outer).unsqueeze(axis + 1)
    # A block whose scale is zero dequantizes to zeros whatever its codes are.
    return to_codes(torch.where(step == 0, 0.0, blocks / step).reshape(x.shape), to_type), scales


def _align(x: Tensor, scale: Tensor, axis: int, block_shape: Dims | None) -> tuple[Tensor, Tensor]:
    """Reshapes the values and their scales so that the two broadcast against each other."""
    scale = scale.float()
    mismatch = f"scales {list(scale.shape)} do not fit {list(x.shape)} on axis {axis}, blocks {block_shape}"
    if scale.ndim <= 1 and scale.numel() == 1:
        return x, scale.reshape(())
    if scale.ndim == 1 and not block_shape:
        require(0 <= axis < x.ndim and x.shape[axis] == len(scale), mismatch)
        return x, scale.reshape([-1 if i == axis else 1 for i in range(x.ndim)])
    require(scale.ndim == x.ndim, mismatch)
    if not block_shape:
        require(0 <= axis < x.ndim, mismatch)
        block_shape = tuple(x.shape[i] // scale.shape[i] if i == axis else 1 for i in range(x.ndim))
    pairs = list(zip(scale.shape, block_shape, strict=True))
    require([count * size for count, size in pairs] == list(x.shape), mismatch)
    blocked = x.reshape([n for pair in pairs for n in pair])
    return blocked, scale.reshape([n for count, _ in pairs for n in (count, 1)])
