"""One ModelOpt quantizer, be it a live module or a node in a graph, as a weight or an activation."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight
from trtquant.formats.activation import NVFP4_BLOCK
from trtquant.formats.elements import FP4_MAX, FP8_MAX

SOURCE = "modelopt"

Format = Literal["fp8", "nvfp4"]
Bits = int | tuple[int, int]
"""ModelOpt's notation: the width of an integer, or a float's exponent and mantissa bits."""

_E2M1, _E4M3 = (2, 1), (4, 3)
# ModelOpt takes an amax this small for zero, since 448 / amax would overflow.
_ZERO_AMAX = FP8_MAX / torch.finfo(torch.float32).max


def format_of(bits: Bits, scale_bits: Bits | None, block: int | None) -> Format:
    if _name(bits) == _name(_E4M3) and scale_bits is None:
        return "fp8"
    if _name(bits) == _name(_E2M1) and scale_bits is not None and _name(scale_bits) == _name(_E4M3):
        return "nvfp4"
    blocks = f" in blocks of {block}" if block else ""
    scales = f" with {_name(scale_bits)} scales" if scale_bits else ""
    raise unsupported(f"{_name(bits)}{blocks}{scales}")


def _name(bits: Bits) -> str:
    return f"INT{bits}" if isinstance(bits, int) else f"E{bits[0]}M{bits[1]}"


def unsupported(what: str) -> InputError:
    return InputError(
        f"trtquant cannot lower ModelOpt's {what}. "
        "Quantize with NVFP4_DEFAULT_CFG or FP8_DEFAULT_CFG, or disable this quantizer."
    )


@dataclass(frozen=True, eq=False)
class Quantizer:
    format: Format
    amax: Tensor
    block: int | None = None

    def __post_init__(self) -> None:
        if not (self.amax.isfinite() & (self.amax >= 0)).all():
            raise InputError(
                "its scale (amax) is NaN, infinite or negative. Calibrate again, on data for which the "
                "model's values stay finite."
            )
        if self.format == "nvfp4" and self.amax.numel() != 1:
            raise unsupported("NVFP4 with more than one global scale")
        if self.format == "nvfp4" and (self.block is None or self.block < 2 or self.block % 2):
            raise unsupported(f"NVFP4 in blocks of {self.block}")

    def activation(self) -> ActivationQuant:
        if self.amax.numel() != 1:
            raise unsupported("FP8 activations with more than one scale")
        if self.format == "nvfp4" and self.block != NVFP4_BLOCK:
            raise unsupported(f"NVFP4 activations in blocks of {self.block} (TensorRT has only 16)")
        return ActivationQuant(self.format, self._scale().item())

    def pack(self, weight: Tensor) -> QuantizedWeight:
        """The codes and scales behind the values that ModelOpt's fake quantization gives."""
        if weight.is_meta:
            raise InputError("its weight is on the meta device. Load the whole model into memory first.")
        if not weight.isfinite().all():
            raise InputError("its weight holds NaN or infinity. Load an undamaged checkpoint.")
        weight = torch.atleast_1d(weight.detach()).float().contiguous()
        return self._pack_fp8(weight) if self.format == "fp8" else self._pack_nvfp4(weight)

    def _safe_amax(self) -> Tensor:
        amax = self.amax.float()
        return torch.where(amax <= _ZERO_AMAX, 1.0, amax)

    def _scale(self) -> Tensor:
        """In ModelOpt's order of operations, which decides the last bit."""
        amax = self._safe_amax()
        return 1 / (FP8_MAX / amax) if self.format == "fp8" else amax / (FP4_MAX * FP8_MAX)

    def _pack_fp8(self, weight: Tensor) -> QuantizedWeight:
        per_row = (weight.shape[0], *[1] * (weight.ndim - 1))
        if self.amax.numel() != 1 and self.amax.shape != per_row:
            raise unsupported(f"FP8 with scales {list(self.amax.shape)} on a weight {list(weight.shape)}")
        codes = (weight * (FP8_MAX / self._safe_amax()).to(weight.device)).clamp_(-FP8_MAX, FP8_MAX)
        scales = self._scale().reshape(-1).to(weight.device)
        return _fp8("fp8", codes.to(torch.float8_e4m3fn), scales)

    def _pack_nvfp4(self, weight: Tensor) -> QuantizedWeight:
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        assert self.block is not None
        # A row shorter than a block, as a convolution's is, has the same values with less padding.
        block = min(self.block, weight.shape[-1] + weight.shape[-1] % 2)
        global_scale = self._scale().reshape(()).to(weight.device)
        packed, scales, _ = NVFP4QTensor.quantize(weight, block, weights_scaling_factor_2=global_scale)
        return QuantizedWeight(
            format="nvfp4",
            element=Element.FP4,
            shape=tuple(weight.shape),
            codes=packed._quantized_data.reshape(-1),
            block=block,
            scales=_fp8("nvfp4 scale", scales, global_scale.reshape(1)),
            padding=-weight.shape[-1] % block,
        )


def quantized_layer(name: str, weight: QuantizedWeight, for_input: Quantizer | None) -> QuantizedLayer:
    if for_input is None:
        return QuantizedLayer(name, SOURCE, weight)
    activation = for_input.activation()
    saw_zeros = bool(for_input.amax <= _ZERO_AMAX)
    note = "Calibration saw only zeros at the input, so its range is taken as 1." if saw_zeros else ""
    return QuantizedLayer(name, SOURCE, weight, activation, note)


def _fp8(format: str, codes: Tensor, scales: Tensor) -> QuantizedWeight:
    block = math.prod(codes.shape) // scales.numel()
    return QuantizedWeight(
        format, Element.FP8, tuple(codes.shape), codes.view(torch.uint8).reshape(-1), block, scales
    )
