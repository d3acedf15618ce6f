"""comfy-kitchen's layouts, for its live tensors and for ComfyUI's files."""

import dataclasses

import torch
from torch import Tensor

from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, Element, QuantizedWeight, assembly, cutting
from trtquant.formats.activation import MX_BLOCK, NVFP4_BLOCK
from trtquant.formats.assembly import dims
from trtquant.formats.packing import as_bytes
from trtquant.formats.weight import SAME_CHECKPOINT

INT8_INPUTS = ActivationQuant("int8", span="row")
"""The INT8 layout's product quantizes its input by itself."""

Shape = tuple[int, ...]


def fp8(codes: Tensor, scale: Tensor) -> QuantizedWeight:
    if codes.dtype not in assembly.FLOAT8_FORMATS or scale.numel() != 1:
        raise InputError(
            f"an FP8 weight has float8 codes and one scale, but this has {codes.dtype} and "
            f"{dims(scale.shape)}. {SAME_CHECKPOINT}"
        )
    return assembly.eight_bit(codes, scale)


def int8(codes: Tensor, scale: Tensor, *, or_one: bool = True) -> QuantizedWeight:
    if codes.dtype != torch.int8:
        raise InputError(f"its INT8 weight is {codes.dtype}. {SAME_CHECKPOINT}")
    return assembly.eight_bit(codes, assembly.per_row(scale, codes, or_one=or_one))


def nvfp4(data: Tensor, scales: Tensor, global_scale: Tensor, shape: Shape) -> QuantizedWeight:
    rows, columns = _padded(data, (torch.uint8,), 2, NVFP4_BLOCK, shape)
    scales = _unswizzled(scales, torch.float8_e4m3fn, rows, columns // NVFP4_BLOCK)
    nested = assembly.fp8_scales(scales, global_scale)
    weight = QuantizedWeight("nvfp4", Element.FP4, (rows, columns), as_bytes(data), NVFP4_BLOCK, nested)
    return _cropped(dataclasses.replace(weight, high_first=True), shape)


def mxfp8(data: Tensor, scales: Tensor, shape: Shape) -> QuantizedWeight:
    rows, columns = _padded(data, (torch.float8_e4m3fn, torch.uint8), 1, MX_BLOCK, shape)
    nested = assembly.e8m0_scales(_unswizzled(scales, torch.float8_e8m0fnu, rows, columns // MX_BLOCK))
    return _cropped(
        QuantizedWeight("mxfp8", Element.FP8, (rows, columns), as_bytes(data), MX_BLOCK, nested), shape
    )


def awq(data: Tensor, scales: Tensor, offsets: Tensor, group: int, shape: Shape) -> QuantizedWeight:
    """``(code - 8) * scale + offset``, with both of those ``[K / group, N]``."""
    fits = data.ndim == scales.ndim == len(shape) == 2 and data.element_size() == 1
    if not fits or scales.shape != offsets.shape or len(data) < shape[0] or 2 * data.shape[1] < shape[1]:
        raise InputError(
            f"{dims(data.shape)} bytes do not make a {dims(shape)} AWQ weight. {SAME_CHECKPOINT}"
        )
    stored, codes = (len(data), 2 * data.shape[1]), as_bytes(data)
    weight = assembly.in_blocks(
        "int4", Element.INT4, stored, codes, scales.t(), (1, group), offset=offsets.t()
    )
    return _cropped(weight, shape)


def _padded(data: Tensor, types: tuple[torch.dtype, ...], per_byte: int, block: int, shape: Shape) -> Shape:
    """The stored shape. Both axes are padded to the block, though some writers leave the rows."""
    if len(shape) == 2 and data.ndim == 2 and data.dtype in types:
        rows, columns = len(data), data.shape[1] * per_byte
        if rows in (shape[0], shape[0] + -shape[0] % block) and columns == shape[1] + -shape[1] % block:
            return rows, columns
    raise InputError(
        f"{dims(data.shape)} {data.dtype} codes do not make a {dims(shape)} weight in blocks of {block}. "
        "Check that the checkpoint is for this model."
    )


def _unswizzled(scales: Tensor, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    """cuBLAS keeps scales in tiles of 128 rows by 4 columns, with row ``32 * a + b`` at ``(b, a)``."""
    down, across = -(-rows // 128), -(-columns // 4)
    if scales.dtype not in (dtype, torch.uint8) or scales.shape not in (
        (128 * down, 4 * across),
        (512 * down * across,),
    ):
        raise InputError(
            f"it needs {128 * down}x{4 * across} block scales of {dtype}, "
            f"found {dims(scales.shape)} of {scales.dtype}. {SAME_CHECKPOINT}"
        )
    tiles = as_bytes(scales).view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(128 * down, 4 * across)[:rows, :columns].contiguous()


def _cropped(weight: QuantizedWeight, shape: Shape) -> QuantizedWeight:
    return cutting.first_columns(cutting.rows(weight, 0, shape[0]), shape[1])
