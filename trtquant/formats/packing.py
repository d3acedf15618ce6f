"""Two 4-bit codes to a byte."""

import torch
from torch import Tensor


def unpack_nibbles(packed: Tensor, *, high_first: bool) -> Tensor:
    low, high = packed & 0xF, packed >> 4
    return torch.stack((high, low) if high_first else (low, high), dim=-1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Packs an even number of codes along the last axis, the first of each pair in the low nibble."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def swap_nibbles(packed: Tensor) -> Tensor:
    return (packed << 4).bitwise_or_(packed >> 4)
