"""Rounds a matrix to the nearest values of a format that TensorRT fuses, a few rows at a time."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.formats import assembly, cutting
from trtquant.formats.activation import NVFP4_BLOCK
from trtquant.formats.elements import FP4_MAX, FP8_MAX, Element
from trtquant.formats.packing import CHUNK, as_bytes, pack
from trtquant.formats.weight import QuantizedWeight

INT4_BLOCK = 32
Matrix = QuantizedWeight | Tensor
_Parts = tuple[Tensor, Tensor, Tensor]
"""Codes, scales, and the values that they stand for."""


def requantized(matrix: Matrix, format: str, dtype: torch.dtype) -> tuple[QuantizedWeight, float]:
    """And its relative L2 distance from the matrix. ``dtype`` is the type that the layer computes in."""
    rows, columns = matrix.shape
    block = {"int4": INT4_BLOCK, "nvfp4": NVFP4_BLOCK}.get(format, columns)
    padding = -columns % block
    quantize: Callable[[Tensor], _Parts] = _fp8 if format == "fp8" else _int8
    if format == "int4":
        quantize = lambda values: _int4(values, dtype)  # noqa: E731
    elif format == "nvfp4":
        largest = torch.stack([values.abs().max() for values in _slabs(matrix)]).max()
        global_scale = _nonzero(largest / (FP4_MAX * FP8_MAX))
        quantize = lambda values: _nvfp4(values, global_scale)  # noqa: E731
    codes, scales, lost, whole = [], [], 0.0, 0.0
    for slab in _slabs(matrix):
        values = pad(slab, (0, padding)).view(-1, block)
        new_codes, new_scales, rounded = quantize(values)
        codes.append(as_bytes(new_codes))
        scales.append(new_scales.flatten())
        lost += float(rounded.sub_(values).norm()) ** 2
        whole += float(values.norm()) ** 2
    all_scales = torch.cat(scales)
    weight = QuantizedWeight(
        format,
        Element.FP4 if format == "nvfp4" else Element(format),
        (rows, columns),
        torch.cat(codes),
        block,
        assembly.fp8_scales(all_scales, global_scale) if format == "nvfp4" else all_scales,
        padding=padding,
        twos_complement=format == "int4",
    )
    return weight, math.sqrt(lost / whole) if whole else 0.0


def _slabs(matrix: Matrix) -> Iterator[Tensor]:
    rows, columns = matrix.shape
    height = max(1, CHUNK // columns)
    for start in range(0, rows, height):
        if isinstance(matrix, Tensor):
            yield matrix.detach()[start : start + height].float().contiguous()
        else:
            yield cutting.rows(matrix, start, min(start + height, rows)).decode()


def _int8(values: Tensor) -> _Parts:
    scales = _nonzero(values.abs().amax(1, keepdim=True) / 127)
    codes = (values / scales).round_()
    return codes.to(torch.int8), scales, codes * scales


def _fp8(values: Tensor) -> _Parts:
    scales = _nonzero(values.abs().amax(1, keepdim=True) / FP8_MAX)
    codes = (values / scales).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * scales


def _int4(values: Tensor, dtype: torch.dtype) -> _Parts:
    """The scales have the matmul's type, as fusion needs."""
    low, high = values.aminmax(dim=1, keepdim=True)
    scales = _nonzero(torch.maximum(high / 7, low / -8).to(dtype))
    codes = (values / scales.float()).round_().clamp_(-8, 7)
    return pack(as_bytes(codes.to(torch.int8)) & 0xF, 4), scales, codes * scales.float()


def _nvfp4(values: Tensor, global_scale: Tensor) -> _Parts:
    table = Element.FP4.values()
    assert table is not None
    table = table.to(values.device)
    largest = values.abs().amax(1, keepdim=True)
    scale_codes = (largest / (FP4_MAX * global_scale)).clamp_(max=FP8_MAX).to(torch.float8_e4m3fn)
    scales = scale_codes.float() * global_scale
    sizes = torch.bucketize(values.abs() / _nonzero(scales), (table[:7] + table[1:8]) / 2, out_int32=True)
    codes = sizes + 8 * (values < 0)
    return pack(codes.flatten().to(torch.uint8), 4), scale_codes.view(torch.uint8), table[codes] * scales


def _nonzero(scales: Tensor) -> Tensor:
    """Any scale serves for zeros."""
    return torch.where(scales > 0, scales, 1.0)
