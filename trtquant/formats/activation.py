"""How a layer's input is quantized."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from trtquant.formats.elements import FP4_MAX, round_to_fp4, round_to_fp8

NVFP4_BLOCK = 16


@dataclass(frozen=True)
class ActivationQuant:
    """FP8 under one calibrated scale, or NVFP4 under a calibrated global scale.

    NVFP4 finds an FP8 scale for each 16 values along the last axis at run time.
    """

    format: Literal["fp8", "nvfp4"]
    scale: float
    """Positive, and exactly a float32."""

    def apply(self, x: Tensor) -> Tensor:
        """Quantizes and dequantizes in float32, and rounds once to the input's type."""
        scale = torch.full((), self.scale, dtype=torch.float32, device=x.device)
        if self.format == "fp8":
            return (round_to_fp8(x.float() / scale) * scale).to(x.dtype)
        width = x.shape[-1]
        blocks = pad(x.float(), (0, -width % NVFP4_BLOCK)).unflatten(-1, (-1, NVFP4_BLOCK))
        scales = round_to_fp8(blocks.abs().amax(-1, keepdim=True) / (FP4_MAX * scale)) * scale
        codes = round_to_fp4(blocks / torch.where(scales == 0, 1.0, scales))
        return (codes * scales).flatten(-2)[..., :width].to(x.dtype)
