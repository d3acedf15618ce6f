"""Memory as TensorRT needs it: contiguous, aligned, on the engine's device, and never at address 0."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT = 256


def empty_bytes(nbytes: int, device: torch.device) -> Tensor:
    """At least one byte, since a tensor with no elements has no address."""
    nbytes = max(nbytes, 1)
    memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
    if memory.data_ptr() % ALIGNMENT == 0:  # PyTorch's CUDA allocator always aligns this far.
        return memory
    memory = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device=device)
    start = -memory.data_ptr() % ALIGNMENT
    return memory[start : start + nbytes]


def viewed(memory: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return memory[: math.prod(shape) * dtype.itemsize].view(dtype).view(tuple(shape))


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    x = torch.empty(tuple(shape), dtype=dtype, device=device)
    return x if x.data_ptr() % ALIGNMENT == 0 else viewed(empty_bytes(x.nbytes, device), shape, dtype)


def is_bindable(x: Tensor, device: torch.device) -> bool:
    if x.device != device or not x.is_contiguous() or x.is_neg():
        return False
    return ((address := x.data_ptr()) != 0 and address % ALIGNMENT == 0) or not x.numel()


def are_aligned(addresses: Sequence[int]) -> bool:
    return all(addresses) and math.gcd(ALIGNMENT, *addresses) == ALIGNMENT


def bindable(x: Tensor, device: torch.device) -> Tensor:
    """The tensor itself if TensorRT can read it, and otherwise a copy that it can read."""
    return x if is_bindable(x, device) else empty(x.shape, x.dtype, device).copy_(x)
