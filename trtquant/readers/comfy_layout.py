"""Interprets comfy-kitchen's packed layouts. Shared by its live tensors and by ComfyUI's checkpoints."""

import torch
from torch import Tensor

from trtquant.core.errors import InputError
from trtquant.core.wording import dims
from trtquant.formats import ActivationQuant, Element, QuantizedWeight, constructors, slicing
from trtquant.formats.activation import MX_BLOCK, NVFP4_BLOCK
from trtquant.formats.constructors import Shape
from trtquant.formats.packing import as_bytes
from trtquant.formats.weight import SAME_CHECKPOINT

INT8_INPUTS = ActivationQuant("int8", span="row")
"""The INT8 layout's matmul always quantizes its input, with a run-time scale for each row."""


def uncalibrated_inputs(format: str) -> ActivationQuant:
    """With no stored input scale, ComfyUI uses 1 for FP8, and computes one at run time for the others."""
    return ActivationQuant(format, 1.0 if format.startswith("fp8") else None)


def fp8(codes: Tensor, scale: Tensor) -> QuantizedWeight:
    if codes.dtype not in constructors.FLOAT8_FORMATS or scale.numel() != 1:
        raise InputError(
            f"an FP8 weight has float8 codes and one scale, but this has {codes.dtype} and "
            f"{dims(scale.shape)}. {SAME_CHECKPOINT}"
        )
    return constructors.eight_bit(codes, scale)


def int8(codes: Tensor, scale: Tensor, *, or_one: bool = True) -> QuantizedWeight:
    if codes.dtype != torch.int8:
        raise InputError(f"its INT8 weight is {codes.dtype}. {SAME_CHECKPOINT}")
    return constructors.eight_bit(codes, constructors.per_row(scale, codes, or_one=or_one))


def nvfp4(data: Tensor, scales: Tensor, global_scale: Tensor, shape: Shape) -> QuantizedWeight:
    rows, columns = _padded(data, (torch.uint8,), 2, NVFP4_BLOCK, shape)
    scales = _unswizzled(scales, torch.float8_e4m3fn, rows, columns // NVFP4_BLOCK)
    nested = constructors.fp8_scales(scales, global_scale)
    stored, codes = (rows, columns), as_bytes(data)
    weight = QuantizedWeight("nvfp4", Element.FP4, stored, codes, NVFP4_BLOCK, nested, high_first=True)
    return _cropped(weight, shape)


def mxfp8(data: Tensor, scales: Tensor, shape: Shape) -> QuantizedWeight:
    rows, columns = _padded(data, (torch.float8_e4m3fn, torch.uint8), 1, MX_BLOCK, shape)
    nested = constructors.e8m0_scales(_unswizzled(scales, torch.float8_e8m0fnu, rows, columns // MX_BLOCK))
    weight = QuantizedWeight("mxfp8", Element.FP8, (rows, columns), as_bytes(data), MX_BLOCK, nested)
    return _cropped(weight, shape)


def awq(data: Tensor, scales: Tensor, offsets: Tensor, group: int, shape: Shape) -> QuantizedWeight:
    """A value is ``(code - 8) * scale + offset``. The scales and the offsets are both ``[K / group, N]``."""
    fits = data.ndim == scales.ndim == len(shape) == 2 and data.element_size() == 1
    if not fits or scales.shape != offsets.shape or len(data) < shape[0] or 2 * data.shape[1] < shape[1]:
        raise InputError(
            f"{dims(data.shape)} bytes do not make a {dims(shape)} AWQ weight. {SAME_CHECKPOINT}"
        )
    stored, codes = (len(data), 2 * data.shape[1]), as_bytes(data)
    weight = constructors.in_blocks(
        "int4", Element.INT4, stored, codes, scales.t(), (1, group), offset=offsets.t()
    )
    return _cropped(weight, shape)


def _padded(data: Tensor, types: tuple[torch.dtype, ...], per_byte: int, block: int, shape: Shape) -> Shape:
    """Returns the stored shape. Both axes are padded to the block, but some tools pad only the columns."""
    if len(shape) == 2 and data.ndim == 2 and data.dtype in types:
        rows, columns = len(data), data.shape[1] * per_byte
        if rows in (shape[0], shape[0] + -shape[0] % block) and columns == shape[1] + -shape[1] % block:
            return rows, columns
    raise InputError(
        f"{dims(data.shape)} {data.dtype} codes do not make a {dims(shape)} weight in blocks of {block}. "
        "Check that the checkpoint is for this model."
    )


def _unswizzled(scales: Tensor, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    """Undoes cuBLAS's scale layout: tiles of 128 rows by 4 columns, with row ``32 * a + b`` at ``(b, a)``."""
    down, across = -(-rows // 128), -(-columns // 4)
    shapes = [(128 * down, 4 * across), (512 * down * across,)]
    if scales.dtype not in (dtype, torch.uint8) or scales.shape not in shapes:
        raise InputError(
            f"it needs {128 * down}x{4 * across} block scales of {dtype}, "
            f"found {dims(scales.shape)} of {scales.dtype}. {SAME_CHECKPOINT}"
        )
    tiles = as_bytes(scales).view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(128 * down, 4 * across)[:rows, :columns].contiguous()


def _cropped(weight: QuantizedWeight, shape: Shape) -> QuantizedWeight:
    return slicing.first_columns(slicing.rows(weight, 0, shape[0]), shape[1])
