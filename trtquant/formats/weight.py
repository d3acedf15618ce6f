"""The one value type for a packed weight, whichever library made it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.errors import InputError
from trtquant.formats.elements import Element
from trtquant.formats.packing import swap_nibbles, unpack_nibbles

_SAME_CHECKPOINT = "Load the weight and its quantization state from the same checkpoint."


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """In row-major order, ``value[i] = table[codes[i]] * scales[i // block] + offset``, in float32.

    A block may straddle rows, and the last one may be short. A block as long as a row gives
    per-channel scales, and one as long as the weight a single scale.
    """

    format: str
    """What users call it: "nvfp4", "fp8", "nf4"."""
    element: Element
    shape: tuple[int, ...]
    """The weight as the model sees it, without padding."""
    codes: Tensor
    """uint8 ``[ceil(count * bits / 8)]``."""
    block: int
    scales: "Tensor | QuantizedWeight"
    """float32 ``[blocks]``, or quantized in their turn, as NVFP4's and nested NF4's are."""
    table: Tensor | None = None
    """float32 ``[2 ** bits]``, for the elements that have no fixed values."""
    offset: Tensor | None = None
    """float32 ``[1]``."""
    padding: int = 0
    """Zeros stored at the end of the last axis, to fill its last block."""
    high_first: bool = False
    """Whether a byte's first code is its high nibble. Kept as found, so that storage can be shared."""

    def __post_init__(self) -> None:
        what = f"a {'x'.join(map(str, self.shape))} {self.format} weight in blocks of {self.block}"
        if self.block < 1 or self.count < 1:
            raise InputError(f"{what} is empty. Leave this layer unquantized.")
        scales = self.scales.numel() if isinstance(self.scales, Tensor) else self.scales.count
        sizes = [("bytes of codes", self.codes.numel(), math.ceil(self.count * self.element.bits / 8))]
        sizes.append(("scales", scales, self.blocks))
        if self.element in (Element.TABLE4, Element.TABLE8):
            entries = 0 if self.table is None else self.table.numel()
            sizes.append(("table entries", entries, 2**self.element.bits))
        for part, found, needed in sizes:
            if found != needed:
                raise InputError(f"{what} needs {needed} {part}, found {found}. {_SAME_CHECKPOINT}")

    def check_values(self) -> None:
        """Reads the scales, so a reader calls it once; the constructor also runs on traced tensors."""
        scales = self._decoded_scales()
        for part, values in (("scale", scales), ("table entry", self.table), ("offset", self.offset)):
            if values is not None and not values.isfinite().all():
                raise InputError(
                    f"a {part} of this {self.format} weight is NaN or infinite. "
                    "Quantize again from finite weights, or load an undamaged checkpoint."
                )

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], self.shape[-1] + self.padding)

    @property
    def count(self) -> int:
        """Stored codes, padding included."""
        return math.prod(self.stored_shape)

    @property
    def blocks(self) -> int:
        return -(-self.count // self.block)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def code_values(self) -> Tensor:
        values = self.element.values() if self.table is None else self.table
        assert values is not None
        return values.to(self.codes.device)

    def low_first_codes(self) -> Tensor:
        """The bytes in TensorRT's order."""
        return swap_nibbles(self.codes) if self.high_first else self.codes

    def decode(self) -> Tensor:
        """The dense float32 weight."""
        codes = self.codes
        if self.element.bits == 4:
            codes = unpack_nibbles(codes, high_first=self.high_first)
        codes = pad(codes[: self.count], (0, self.blocks * self.block - self.count))
        values = self.code_values().index_select(0, codes.int()).view(self.blocks, self.block)
        values *= self._decoded_scales().view(-1, 1)
        if self.offset is not None:
            values += self.offset
        return values.flatten()[: self.count].view(self.stored_shape)[..., : self.shape[-1]].contiguous()

    def _decoded_scales(self) -> Tensor:
        return self.scales if isinstance(self.scales, Tensor) else self.scales.decode()

    # An op's arguments are tensors and text, so a weight travels as tensors() and layout().

    def tensors(self) -> list[Tensor]:
        """Integer views, which ``module.half()`` leaves alone."""
        floats = [tensor.view(torch.int32) for tensor in (self.table, self.offset) if tensor is not None]
        scales = [self.scales.view(torch.int32)] if isinstance(self.scales, Tensor) else self.scales.tensors()
        return [self.codes, *floats, *scales]

    def layout(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "element": self.element.value,
            "shape": list(self.shape),
            "block": self.block,
            "padding": self.padding,
            "high_first": self.high_first,
            "table": self.table is not None,
            "offset": self.offset is not None,
            "scales": None if isinstance(self.scales, Tensor) else self.scales.layout(),
        }

    @classmethod
    def assemble(cls, layout: Mapping[str, Any], tensors: Iterator[Tensor]) -> "QuantizedWeight":
        def floats() -> Tensor:
            return next(tensors).view(torch.float32)

        return cls(
            format=layout["format"],
            element=Element(layout["element"]),
            shape=tuple(layout["shape"]),
            block=layout["block"],
            padding=layout["padding"],
            high_first=layout["high_first"],
            codes=next(tensors),
            table=floats() if layout["table"] else None,
            offset=floats() if layout["offset"] else None,
            scales=cls.assemble(layout["scales"], tensors) if layout["scales"] else floats(),
        )
