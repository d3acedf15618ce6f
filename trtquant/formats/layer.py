"""What a reader makes of a quantized layer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trtquant.errors import InputError
from trtquant.formats.activation import ActivationQuant
from trtquant.formats.weight import SAME_CHECKPOINT, QuantizedWeight, carried, restored, type_name

_PLAIN = ("name", "source", "note", "exact", "rotation", "weight_error", "requantized_from")
_VECTORS = ("multiplier", "order")
_QUANTIZERS = ("activation", "weight_rounding")
MAX_ROTATION = 4096


@dataclass(frozen=True)
class QuantizedLayer:
    """The layer as its source library computes it, before any target is considered.

    A product first multiplies, reorders and rotates its input, in that order, and then quantizes it.
    """

    name: str
    source: str
    weight: QuantizedWeight
    activation: ActivationQuant | None = None
    note: str = ""
    exact: bool = True
    """False where this is not quite what the source computes; the note says how."""
    multiplier: Tensor | None = None
    """Floats ``[K]``: AWQ's and SmoothQuant's pre-quant scale."""
    order: Tensor | None = None
    """int32 ``[K]``: the input column that each stored column meets, as GPTQ's act-order needs."""
    rotation: int = 0
    """The size of the Hadamard matrix that each run of columns was multiplied by, or 0."""
    weight_rounding: ActivationQuant | None = None
    """A second quantization of the decoded weight, as W4A8's to FP8."""
    weight_error: float = 0.0
    requantized_from: str | None = None
    """The source's own format, where the user has asked for another, which cost ``weight_error``."""

    def __post_init__(self) -> None:
        columns, size = self.weight.shape[-1], self.rotation
        if self.multiplier is not None and self.multiplier.numel() != columns:
            found = self.multiplier.numel()
            raise InputError(f"its pre-quant scale has {found} values, not {columns}. {SAME_CHECKPOINT}")
        if size and (size not in (4, 16, 64, 256, 1024, MAX_ROTATION) or columns % size):
            raise InputError(
                f"its {columns} columns cannot be rotated in groups of {size}, which must divide them and be "
                f"a power of 4 up to {MAX_ROTATION}. {SAME_CHECKPOINT}"
            )

    @property
    def transforms_input(self) -> bool:
        return self.multiplier is not None or self.order is not None or bool(self.rotation)

    def transformed(self, x: Tensor) -> Tensor:
        """The input, ready to be quantized."""
        if self.multiplier is not None:
            x = (x.float() * self.multiplier.float()).to(x.dtype)
        return self._rotated(x if self.order is None else x.index_select(-1, self.order))

    def untransformed(self, values: Tensor) -> Tensor:
        """From the decoded weight, the one that gives the same product with the input as it came."""
        values = self._rotated(values)
        if self.order is not None:
            values = values.index_select(-1, self.order.argsort())
        return values if self.multiplier is None else values * self.multiplier.to(values.dtype)

    def _rotated(self, x: Tensor) -> Tensor:
        if not self.rotation:
            return x
        return torch.matmul(x.unflatten(-1, (-1, self.rotation)), hadamard(self.rotation).to(x)).flatten(-2)

    def tensors(self) -> list[Tensor]:
        return [*self.weight.tensors(), *carried(self.multiplier), *carried(self.order)]

    def layout(self) -> dict[str, Any]:
        quantizers = {name: getattr(self, name) for name in _QUANTIZERS}
        return {
            "weight": self.weight.layout(),
            **{name: getattr(self, name) for name in _PLAIN},
            **{name: type_name(getattr(self, name)) for name in _VECTORS},
            **{name: quantizer and quantizer.layout() for name, quantizer in quantizers.items()},
        }

    @classmethod
    def assemble(cls, layout: Mapping[str, Any], tensors: Sequence[Tensor]) -> "QuantizedLayer":
        parts = iter(tensors)
        fields: dict[str, Any] = {"weight": QuantizedWeight.assemble(layout["weight"], parts)}
        fields |= {name: layout[name] for name in _PLAIN if name in layout}
        fields |= {name: restored(layout[name], parts) for name in _VECTORS}
        fields |= {name: ActivationQuant.assemble(layout[name]) for name in _QUANTIZERS}
        return cls(**fields)


def multiplier(scale: Tensor | None) -> Tensor | None:
    """A library's pre-quant scale, checked."""
    if scale is None:
        return None
    if not scale.is_floating_point() or not scale.float().isfinite().all():
        raise InputError("its pre-quant scale is NaN, infinite or no float. Load an undamaged checkpoint.")
    scale = scale.detach().reshape(-1).contiguous()
    return scale if scale.element_size() in (2, 4) else scale.float()


def hadamard(size: int) -> Tensor:
    """ConvRot's regular Hadamard matrix, which is symmetric and its own inverse."""
    matrix = base = 1 - 2 * torch.eye(4, dtype=torch.float32).flip(0)
    while len(matrix) < size:
        matrix = torch.kron(matrix, base)
    return matrix / math.sqrt(size)
