"""Several codes to a byte, along the last axis."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def unpack(packed: Tensor, bits: int, *, high_first: bool = False) -> Tensor:
    """``bits`` is 2, 4 or 8."""
    if bits == 8:
        return packed
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(parts[::-1] if high_first else parts, dim=-1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    """A byte's first code goes in its lowest bits. Zeros fill the last byte."""
    if bits == 8:
        return codes
    per_byte = 8 // bits
    codes = pad(codes, (0, -codes.shape[-1] % per_byte))
    packed = codes[..., 0::per_byte].clone()
    for position in range(1, per_byte):
        packed |= codes[..., position::per_byte] << (position * bits)
    return packed


def unpack_stream(packed: Tensor, bits: int) -> Tensor:
    """Codes of any width up to 8 that run on across bytes, lowest bit first."""
    if 8 % bits == 0:
        return unpack(packed, bits)
    starts = torch.arange(packed.shape[-1] * 8 // bits, device=packed.device) * bits
    wide = pad(packed, (0, 1)).short()
    pairs = wide[..., starts // 8] | (wide[..., starts // 8 + 1] << 8)
    return ((pairs >> (starts % 8).short()) & ((1 << bits) - 1)).to(torch.uint8)


def swap_nibbles(packed: Tensor) -> Tensor:
    return (packed << 4).bitwise_or_(packed >> 4)


def as_bytes(tensor: Tensor) -> Tensor:
    """Flat. It shares the tensor's storage if that is contiguous."""
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)
