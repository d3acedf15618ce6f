"""How the simulator holds a tensor of each TensorRT dtype, and the checks that its layers share."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from trtquant.core.errors import SimulationError
from trtquant.network.layers import Value, Weights

TORCH_TYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT64": torch.int64,
    "INT32": torch.int32,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}
NARROW_TYPES = {
    "FP8": ml_dtypes.float8_e4m3fn,
    "FP4": ml_dtypes.float4_e2m1fn,
    "INT4": ml_dtypes.int4,
    "E8M0": ml_dtypes.float8_e8m0fnu,
}
_NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}


@dataclass(frozen=True)
class Narrow:
    """FP8, FP4, INT4 or E8M0 codes, held as the float32 numbers that they represent."""

    dtype: str
    numbers: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.numbers.shape


Data = Tensor | Narrow


def type_of(data: Data) -> str:
    return data.dtype if isinstance(data, Narrow) else _NAMES.get(data.dtype, str(data.dtype))


def require(condition: object, rule: str) -> None:
    if not condition:
        raise SimulationError(f"{rule}.")


def only(name: str, value: object, *known: object) -> None:
    """Refuses a value of an attribute that the simulator does not implement."""
    require(value in known, f"the simulator does not know {name}={value}")


def from_weights(weights: Weights, shape: tuple[int, ...]) -> Data:
    require(math.prod(shape) == weights.count, f"{weights.count} values do not fill the shape {shape}")
    data = np.frombuffer(weights.data, np.uint8)
    if weights.dtype in TORCH_TYPES:
        return torch.from_numpy(data.copy()).view(TORCH_TYPES[weights.dtype]).reshape(shape)
    only("type", weights.dtype, *NARROW_TYPES)
    byte = np.arange(256, dtype=np.uint8)
    # A 4-bit constant holds its first element in the low nibble.
    codes = byte if weights.dtype in ("FP8", "E8M0") else np.stack([byte & 0xF, byte >> 4], axis=1)
    numbers = codes.view(NARROW_TYPES[weights.dtype]).astype(np.float32).take(data, axis=0)
    return Narrow(weights.dtype, torch.from_numpy(numbers).flatten()[: weights.count].reshape(shape))


def byte_count(dtype: str, count: int) -> int:
    if dtype in TORCH_TYPES:
        return count * TORCH_TYPES[dtype].itemsize
    return count if dtype in ("FP8", "E8M0") else -(-count // 2)


def from_memory(memory: Tensor, value: Value, shape: tuple[int, ...]) -> Tensor:
    """What TensorRT finds at a contiguous tensor's address, as a view. Narrow codes stay flat bytes."""
    data, nbytes = memory.reshape(-1).view(torch.uint8), byte_count(value.dtype, math.prod(shape))
    require(len(data) >= nbytes, f"the memory for {value.name} is too small")
    data = data[:nbytes]
    return data.view(TORCH_TYPES[value.dtype]).view(shape) if value.dtype in TORCH_TYPES else data


def as_tensor(weights: Weights, shape: tuple[int, ...]) -> Tensor:
    """For the weights of a layer that takes no quantized codes."""
    values = from_weights(weights, shape)
    assert isinstance(values, Tensor)
    return values


def wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def axes_of(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


def same_type(*tensors: Tensor) -> torch.dtype:
    """A strongly typed network promotes no dtypes."""
    types = {tensor.dtype for tensor in tensors}
    require(len(types) == 1, f"its inputs must have the same dtype, but have {sorted(map(str, types))}")
    return types.pop()


def same_rank(*tensors: Tensor) -> None:
    require(len({tensor.ndim for tensor in tensors}) == 1, "its inputs must have the same rank")
