"""The one value type for a packed weight, whichever library made it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.errors import InputError
from trtquant.formats.elements import Element
from trtquant.formats.packing import chunks, in_chunks, swap_nibbles, unpack
from trtquant.mapping import release

SAME_CHECKPOINT = "Load the weight and its quantization state from the same checkpoint."
_UNDAMAGED = "Quantize again from finite weights, or load an undamaged checkpoint."
_PARTS = ("table", "zero_points", "offset", "scales")
_SIZES = ("block", "padding", "skip", "high_first", "twos_complement")


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """In row-major order, ``value[i] = (table[codes[i]] - zero_points[b]) * scales[b] + offset[b]``.

    The arithmetic is float32, and ``b`` is ``i // block``. A block may straddle rows, and the last one may
    be short. A block as long as a row gives per-channel scales, and one as long as the weight a single scale.
    """

    format: str
    """What users call it: "nvfp4", "int8", "nf4"."""
    element: Element
    shape: tuple[int, ...]
    """The weight as the model sees it, without padding."""
    codes: Tensor
    """uint8 ``[ceil(count * bits / 8)]``."""
    block: int
    scales: "Tensor | QuantizedWeight"
    """Flat floats in the source's own type, or quantized in their turn, as NVFP4's and nested NF4's are."""
    table: Tensor | None = None
    """float32 ``[2 ** bits]``, for the elements that have no fixed values."""
    zero_points: Tensor | None = None
    """int8, one in all or one for each scale."""
    offset: Tensor | None = None
    """Floats, one in all or one for each scale."""
    padding: int = 0
    """Codes stored at the end of the last axis, to fill its last block."""
    skip: int = 0
    """Codes stored ahead of the first, where rows were cut from another weight inside a block."""
    high_first: bool = False
    """Whether a byte's first code is its high nibble. Kept as found, so that storage can be shared."""
    twos_complement: bool = False
    """Whether INT4 codes are as TensorRT reads them, and not stored plus 8."""
    tile: tuple[int, int] = (1, 1)
    """For 2-D blocks: how many rows share their scales, and how many blocks a row has."""

    def __post_init__(self) -> None:
        what = f"a {'x'.join(map(str, self.shape))} {self.format} weight in blocks of {self.block}"
        if self.block < 1 or min(self.shape, default=0) < 1:
            raise InputError(f"{what} is empty. Leave this layer unquantized.")
        scales = self.scales.numel() if isinstance(self.scales, Tensor) else math.prod(self.scales.shape)
        sizes = [("bytes of codes", self.codes.numel(), -(-self.count * self.element.bits // 8))]
        sizes.append(("scales", scales, self.scale_count))
        if self.element in (Element.TABLE4, Element.TABLE8):
            entries = 0 if self.table is None else self.table.numel()
            sizes.append(("table entries", entries, 2**self.element.bits))
        for part, values in (("zero points", self.zero_points), ("offsets", self.offset)):
            if values is not None and values.numel() != 1:
                sizes.append((part, values.numel(), self.scale_count))
        for part, found, needed in sizes:
            if found != needed:
                raise InputError(f"{what} needs {needed} {part}, found {found}. {SAME_CHECKPOINT}")

    def checked(self) -> "QuantizedWeight":
        """Reads the values, so a reader calls it once; the constructor also runs on traced tensors.

        Several libraries leave NaN codes in a block of zeros, having divided by its scale of 0. INT4 codes,
        which most readers have just repacked, take TensorRT's form now, so that no second copy is kept.
        """
        if self.codes.is_meta:
            return self
        scales = self.decoded_scales()
        for part, values in (("scale", scales), ("table entry", self.table), ("offset", self.offset)):
            if values is not None and not values.isfinite().all():
                raise InputError(f"a {part} of this {self.format} weight is NaN or infinite. {_UNDAMAGED}")
        if self.element is Element.FP4 and (scales < 0).any():
            raise InputError(f"a scale of this {self.format} weight is negative. {_UNDAMAGED}")
        if self.element is Element.INT4:
            return dataclasses.replace(
                self, codes=self.tensorrt_codes(), high_first=False, twos_complement=True
            )
        if self.element is not Element.FP8 or all((part & 0x7F).max() != 0x7F for part in chunks(self.codes)):
            return self
        is_nan = (self.codes & 0x7F) == 0x7F
        self.refuse_scaled(is_nan)
        return dataclasses.replace(self, codes=self.codes.masked_fill(is_nan, 0))

    def refuse_scaled(self, is_nan: Tensor) -> None:
        """Raises if any of the flagged codes has a scale other than 0."""
        if (
            not is_nan.is_meta
            and (self._in_blocks(is_nan) & (self.decoded_scales().view(self.scale_grid) != 0)).any()
        ):
            raise InputError(f"a code of this {self.format} weight is NaN or infinite. {_UNDAMAGED}")

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.shape[-1] + self.padding)

    @property
    def count(self) -> int:
        """Stored codes, padding included."""
        return self.skip + math.prod(self.stored_shape)

    @property
    def blocks(self) -> int:
        return -(-self.count // self.block)

    @property
    def scale_count(self) -> int:
        return self.blocks // self.tile[0]

    @property
    def grid(self) -> tuple[int, ...]:
        """A shape for the codes, with a short last block filled up, over which ``scale_grid`` broadcasts."""
        rows, across = self.tile
        if rows == 1:
            return self.blocks, self.block
        return self.scale_count // across, rows, across, self.block

    @property
    def scale_grid(self) -> tuple[int, ...]:
        return tuple(1 if axis % 2 else size for axis, size in enumerate(self.grid))

    @property
    def row(self) -> int:
        """Stored codes for each index of the first axis."""
        return math.prod(self.stored_shape[1:])

    @property
    def is_per_row(self) -> bool:
        """Whether it has one float scale in all, or one for each row."""
        plain = isinstance(self.scales, Tensor) and self.tile[0] == 1 and not self.skip
        return plain and self.block in (self.count, self.row)

    @property
    def is_symmetric(self) -> bool:
        return self.zero_points is None and self.offset is None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @property
    def has_tensorrt_codes(self) -> bool:
        return not self.high_first and (self.twos_complement or self.element is not Element.INT4)

    def code_values(self) -> Tensor:
        values = self.element.values() if self.table is None else self.table
        assert values is not None
        return (values.roll(8) if self.twos_complement else values).to(self.codes.device)

    def tensorrt_codes(self) -> Tensor:
        """The bytes with the first code lowest, and INT4 in two's complement."""
        if self.has_tensorrt_codes:
            return self.codes
        flip = 0x88 if self.element is Element.INT4 and not self.twos_complement else 0
        codes = in_chunks(lambda part: (swap_nibbles(part) if self.high_first else part) ^ flip, self.codes)
        release(self.codes)
        return codes

    def unpacked(self) -> Tensor:
        """A byte for each stored code, flat."""
        return unpack(self.codes, self.element.bits, high_first=self.high_first)[: self.count]

    def decode(self) -> Tensor:
        """The dense float32 weight."""
        codes = self._in_blocks(self.unpacked())
        values = self.code_values().index_select(0, codes.flatten().int()).view(self.grid)
        if self.zero_points is not None:
            values -= self._per_block(self.zero_points)
        values *= self._per_block(self.decoded_scales())
        if self.offset is not None:
            values += self._per_block(self.offset)
        stored = values.flatten()[self.skip : self.count].view(self.stored_shape)
        return stored[..., : self.shape[-1]].contiguous()

    def decoded_scales(self) -> Tensor:
        return self.scales.float() if isinstance(self.scales, Tensor) else self.scales.decode().flatten()

    def _in_blocks(self, per_code: Tensor) -> Tensor:
        return pad(per_code, (0, self.blocks * self.block - self.count)).view(self.grid)

    def _per_block(self, values: Tensor) -> Tensor:
        return values.float().expand(self.scale_count).reshape(self.scale_grid)

    # An op's arguments are tensors and text, so a weight travels as tensors() and layout().

    def tensors(self) -> list[Tensor]:
        tensors = [self.codes]
        for part in (getattr(self, name) for name in _PARTS):
            tensors += part.tensors() if isinstance(part, QuantizedWeight) else carried(part)
        return tensors

    def layout(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in _PARTS}
        return {
            "format": self.format,
            "element": self.element.value,
            "shape": list(self.shape),
            "tile": list(self.tile),
            **{name: getattr(self, name) for name in _SIZES},
            **{k: v.layout() if isinstance(v, QuantizedWeight) else type_name(v) for k, v in parts.items()},
        }

    @classmethod
    def assemble(cls, layout: Mapping[str, Any], tensors: Iterator[Tensor]) -> "QuantizedWeight":
        def part(kind: Any) -> Any:
            return cls.assemble(kind, tensors) if isinstance(kind, dict) else restored(kind, tensors)

        return cls(
            format=layout["format"],
            element=Element(layout["element"]),
            shape=tuple(layout["shape"]),
            tile=tuple(layout["tile"]),
            codes=next(tensors),
            **{name: layout[name] for name in _SIZES if name in layout},
            **{name: part(layout[name]) for name in _PARTS},
        )


def carried(tensor: Tensor | None) -> list[Tensor]:
    """An integer view, which ``module.half()`` leaves alone; nothing for None."""
    views = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    return [] if tensor is None else [tensor.view(views[tensor.element_size()])]


def type_name(tensor: Tensor | None) -> str | None:
    return None if tensor is None else str(tensor.dtype).removeprefix("torch.")


def restored(kind: str | None, tensors: Iterator[Tensor]) -> Tensor | None:
    return None if kind is None else next(tensors).view(getattr(torch, kind))
