"""The kinds of code, and the numbers that they stand for."""

from enum import StrEnum

import torch
from torch import Tensor

FP4_MAX = 6.0
FP8_MAX = 448.0


class Element(StrEnum):
    FP4 = "fp4"  # E2M1
    FP8 = "fp8"  # E4M3, with no infinities
    TABLE4 = "table4"  # An index into the weight's own table, as in NF4.
    TABLE8 = "table8"

    @property
    def bits(self) -> int:
        return 4 if self in (Element.FP4, Element.TABLE4) else 8

    def values(self) -> Tensor | None:
        """The float32 value of each code, or None where the weight brings its own table."""
        if self is Element.FP4:
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
            return torch.cat([magnitudes, -magnitudes])
        if self is Element.FP8:
            return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        return None


def round_to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()


def round_to_fp4(x: Tensor) -> Tensor:
    """To nearest, ties to even. E2M1 steps by 0.5 up to 2, by 1 up to 4, then by 2."""
    x = x.clamp(-FP4_MAX, FP4_MAX)
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return (x / step).round() * step
