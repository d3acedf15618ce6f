"""Helpers for the methods that pack integer codes into 32-bit words: GPTQ, AWQ and compressed-tensors.

Each has a scale and a zero point for every group of columns in a row.
"""

import torch
from torch import Tensor

from trtquant.core.errors import InputError
from trtquant.core.wording import dims
from trtquant.formats import QuantizedLayer, constructors
from trtquant.formats.packing import as_bytes, in_chunks, unpack_stream
from trtquant.formats.weight import SAME_CHECKPOINT


def unpack_words(what: str, words: Tensor, bits: int, count: int) -> Tensor:
    """Unpacks to uint8 ``[rows, count]``. A row's first code is in the lowest bits of its first word."""
    needed = -(-count * bits // 32)
    if words.dtype != torch.int32 or words.ndim != 2 or words.shape[1] != needed:
        raise InputError(
            f"{what} needs {needed} int32 words for every {count} codes of {bits} bits, "
            f"but is {dims(words.shape)} {words.dtype}. {SAME_CHECKPOINT}"
        )
    return in_chunks(lambda rows: unpack_stream(as_bytes(rows).view(len(rows), -1), bits)[:, :count], words)


def signed(unsigned: Tensor, bits: int) -> Tensor:
    return (unsigned - (1 << bits - 1)).view(torch.int8)


def grouped(
    name: str,
    source: str,
    bits: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    block: tuple[int, int],
    groups: Tensor | None = None,
) -> QuantizedLayer:
    """Builds a layer from signed codes and zero points. ``groups`` is GPTQ's ``g_idx``, if there is one."""
    order = None if groups is None else _order(groups, codes.shape[1], block[1])
    element, data = constructors.integers(codes if order is None else codes[:, order], bits)
    points = constructors.zero_points(zeros)
    shape = tuple(codes.shape)
    weight = constructors.in_blocks(f"int{bits}", element, shape, data, scales, block, zero_points=points)
    widened = f"TensorRT has no {bits}-bit type, so each code takes {element.bits} bits."
    return QuantizedLayer(name, source, weight, note="" if bits == element.bits else widened, order=order)


def _order(groups: Tensor, columns: int, size: int) -> Tensor | None:
    """The permutation that sorts the columns by group, or None if they are sorted already.

    With act-order, a group's columns are scattered. Sorting makes them contiguous blocks again, and the
    layer's input is permuted to match.
    """
    in_order = torch.arange(columns) // size
    if groups.is_floating_point() or not groups.long().sort().values.equal(in_order):
        raise InputError(f"its g_idx does not put {columns} columns into groups of {size}. {SAME_CHECKPOINT}")
    return None if groups.long().equal(in_order) else groups.argsort(stable=True).int()
