"""How a layer's input is quantized."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.errors import InputError
from trtquant.formats.elements import FP4_MAX, FP8_MAX, power_of_two_above, round_to_fp4, round_to_fp8

NVFP4_BLOCK, MX_BLOCK = 16, 32
INT8_RANGE = (-128, 127)
LEAST_SCALE = 1e-30
"""Stands in for a run-time scale of 0, which only zeros have."""

Span = Literal["tensor", "row"] | int

_OTHER_FLOAT8 = {"fp8_e5m2": torch.float8_e5m2, "fp8_e4m3fnuz": torch.float8_e4m3fnuz}
_PEAKS = {
    "fp8": FP8_MAX,
    "nvfp4": FP4_MAX * FP8_MAX,
    **{format: torch.finfo(dtype).max for format, dtype in _OTHER_FLOAT8.items()},
}


@dataclass(frozen=True)
class ActivationQuant:
    """The input is divided by a scale, rounded to the format, and multiplied by the scale again.

    NVFP4 and the MX formats also find a scale for each block along the last axis, at run time.
    """

    format: str
    """"fp8", "nvfp4", "mxfp8", "mxfp4", "int8" and other widths, or a float8 that TensorRT lacks."""
    scale: float | None = None
    """Positive, and exactly a float32. None: the largest magnitude in the span, over the peak."""
    span: Span = "tensor"
    """What shares a run-time scale: the whole input, its last axis, or a block of that many values."""
    peak: float | None = None
    """Unless given, the format's largest value."""
    bounds: tuple[int, int] = INT8_RANGE
    """The least and greatest integer code, less the zero point."""
    outliers: float = 0.0
    """As in LLM.int8: a column that reaches this magnitude in any row stays as it is. 0 for none."""
    first_rank: int | None = None
    """ModelOpt's scale per row keeps the axes of its first call. This is that call's rank, or 0 before it."""

    @classmethod
    def calibrated(cls, format: str, scale: Tensor | float, **rest: Any) -> "ActivationQuant":
        """From a scale as a library keeps it. Calibration on zeros alone leaves 0, for which any will do."""
        scale = torch.as_tensor(scale).detach().float()
        if scale.numel() != 1:
            raise InputError(f"its input has {scale.numel()} calibrated scales. Quantize it with one.")
        if not 0 <= (value := scale.item()) < math.inf:
            raise InputError(
                f"the scale of its activations is {value}. Calibrate again, or load an undamaged checkpoint."
            )
        return cls(format, value or 1.0, **rest)

    @classmethod
    def assemble(cls, layout: Mapping[str, Any] | None) -> "ActivationQuant | None":
        return None if layout is None else cls(**{**layout, "bounds": tuple(layout["bounds"])})

    def layout(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if name != "first_rank" or value is not None}

    def shared_axes(self, rank: int) -> list[int]:
        """Those along which a run-time scale holds, in an input of this rank or in its blocks."""
        own = (self.first_rank or rank) - 1
        return list(range(0 if self.span == "tensor" or own >= rank else own, rank))

    @property
    def is_integer(self) -> bool:
        return self.format.startswith("int")

    @property
    def block(self) -> int | None:
        """The format's own blocks."""
        return {"nvfp4": NVFP4_BLOCK, "mxfp8": MX_BLOCK, "mxfp4": MX_BLOCK}.get(self.format)

    @property
    def largest(self) -> float:
        return self.peak or _PEAKS.get(self.format, self.bounds[1])

    def apply(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        """Works in float32, and rounds once to the input's type. ``scale`` overrides any other."""
        width, block = x.shape[-1], self.block or (self.span if isinstance(self.span, int) else None)
        values = x.float()
        if block is not None:
            values = pad(values, (0, -width % block)).unflatten(-1, (-1, block))
        scale = self._scale(values) if scale is None else scale.float().clamp(min=LEAST_SCALE)
        rounded = self._rounded(values, scale)
        if block is not None:
            rounded = rounded.flatten(-2)[..., :width]
        if self.outliers:
            rounded = torch.where((values.abs() >= self.outliers).reshape(-1, width).any(0), values, rounded)
        return rounded.to(x.dtype).contiguous()

    def _scale(self, values: Tensor) -> Tensor:
        if self.scale is not None:
            return torch.full((), self.scale, dtype=torch.float32, device=values.device)
        sizes = values.abs()
        if self.outliers:
            sizes = sizes.masked_fill(sizes >= self.outliers, 0)
        largest = sizes.amax(self.shared_axes(sizes.ndim), keepdim=True)
        return (largest / self.largest).clamp(min=LEAST_SCALE)

    def _rounded(self, values: Tensor, scale: Tensor) -> Tensor:
        if self.is_integer:
            return (values / scale).round().clamp(*self.bounds) * scale
        if self.block is None:
            return round_to_fp8(values / scale, _OTHER_FLOAT8.get(self.format, torch.float8_e4m3fn)) * scale
        largest = values.abs().amax(-1, keepdim=True)
        if self.format == "nvfp4":
            scales = round_to_fp8(largest / (FP4_MAX * scale)) * scale
        else:
            scales = power_of_two_above(largest / (FP8_MAX if self.format == "mxfp8" else FP4_MAX))
        to_codes = round_to_fp8 if self.format == "mxfp8" else round_to_fp4
        return to_codes(values / torch.where(scales == 0, 1.0, scales)) * scales
