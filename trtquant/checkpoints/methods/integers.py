"""Integer codes in 32-bit words, with a scale and a zero point for each group of a row."""

import torch
from torch import Tensor

from trtquant.errors import InputError
from trtquant.formats import QuantizedLayer, QuantizedWeight, assembly
from trtquant.formats.assembly import dims
from trtquant.formats.packing import as_bytes, in_chunks, unpack_stream
from trtquant.formats.weight import SAME_CHECKPOINT


def unpack_words(what: str, words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 ``[rows, count]``, from rows in which the first code is lowest."""
    needed = -(-count * bits // 32)
    if words.dtype != torch.int32 or words.ndim != 2 or words.shape[1] != needed:
        raise InputError(
            f"{what} needs {needed} int32 words for each {count} codes of {bits} bits, "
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
    """From signed codes and zero points. ``groups`` gives each column's group, if they are out of order."""
    order = None if groups is None else _order(groups, codes.shape[1], block[1])
    element, data = assembly.integers(codes if order is None else codes[:, order], bits)
    weight: QuantizedWeight = assembly.in_blocks(
        f"int{bits}",
        element,
        tuple(codes.shape),
        data,
        scales,
        block,
        zero_points=assembly.zero_points(zeros),
    )
    note = (
        ""
        if bits == element.bits
        else f"TensorRT has no {bits}-bit type, so each code takes {element.bits} bits."
    )
    return QuantizedLayer(name, source, weight, note=note, order=order)


def _order(groups: Tensor, columns: int, size: int) -> Tensor | None:
    """Sorting the columns by group makes blocks of them again, and the input is reordered to match."""
    in_order = torch.arange(columns) // size
    if (
        groups.is_floating_point()
        or groups.shape != in_order.shape
        or not groups.long().sort().values.equal(in_order)
    ):
        raise InputError(f"its g_idx does not put {columns} columns into groups of {size}. {SAME_CHECKPOINT}")
    return None if groups.long().equal(in_order) else groups.argsort(stable=True).int()
