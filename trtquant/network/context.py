"""The simulator as an execution context, so that it runs behind the same code as a plan on a GPU.

Like TensorRT, it sees only the address of a bound tensor, and refuses calls that come in the wrong order.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.network.layers import Dims, Network, Value
from trtquant.network.simulator import Values, simulate
from trtquant.network.values import TORCH_TYPES, from_memory, require

Profile = Mapping[str, tuple[Dims, Dims]]
"""The smallest and the largest shape of each dynamic input."""
_ALIGNMENT = 256


class SimulatedContext:
    def __init__(self, network: Network, profiles: Sequence[Profile]) -> None:
        self._network, self._profiles, self._profile = network, profiles or [{}], 0
        self._values = {value.name: value for value in (*network.inputs, *network.outputs)}
        updates = (layer for layer in network.layers if layer.kind == "KV_CACHE_UPDATE")
        self._aliases = {layer.outputs[0].name: layer.inputs[0].name for layer in updates if layer.inputs[0]}
        self._shapes: Mapping[str, Dims] | None = None
        self._memory: dict[str, Tensor | None] = {}
        self._kept: Values | None = None

    def tensors(self) -> dict[str, str]:
        dtypes = {name: TORCH_TYPES.get(value.dtype, value.dtype) for name, value in self._values.items()}
        return {name: str(dtype).removeprefix("torch.") for name, dtype in dtypes.items()}

    def select_profile(self, index: int, stream: Any) -> None:
        require(0 <= index < len(self._profiles), f"the network has no optimization profile {index}")
        self._profile, self._shapes = index, None

    def set_shapes(self, shapes: Mapping[str, Dims]) -> None:
        for name, (low, high) in self._profiles[self._profile].items():
            fits = all(a <= size <= b for a, size, b in zip(low, shapes[name], high, strict=True))
            require(fits, f"the shape of {name} is outside optimization profile {self._profile}")
        self._shapes = dict(shapes)

    def output_shape(self, name: str) -> Dims | None:
        """The simulator infers no shapes ahead of a run, so every dynamic output is allocated late."""
        return None if -1 in (shape := self._values[name].shape) else shape

    def scratch_bytes(self) -> int:
        return 0

    def bind(self, name: str, memory: Tensor | None) -> None:
        self._memory[name] = None if memory is None else _at_address(memory)

    def bind_all(self, tensors: Mapping[str, Tensor], addresses: Sequence[int]) -> None:
        for name, memory in tensors.items():
            self.bind(name, memory)

    def set_scratch(self, memory: Tensor) -> None:
        _at_address(memory)

    def enqueue(self, stream: Any, allocate: Callable[[str, int], Tensor]) -> dict[str, Dims]:
        """Dequantized weights are cached from the second call on, since most networks are run once."""
        memory, shapes, late = self._memory, self._shapes, {}
        require(
            shapes is not None and memory.keys() == self._values.keys(), "a shape or an address is not set"
        )
        assert shapes is not None
        inputs = {
            v.name: _viewed(memory[v.name], v, shapes.get(v.name, v.shape)) for v in self._network.inputs
        }
        results = simulate(self._network, inputs, self._kept)
        self._kept = self._kept or {}
        for name, y in results.items():
            if name in self._aliases:
                ends = [memory[name], memory[self._aliases[name]]]
                require(len({x is not None and x.data_ptr() for x in ends}) == 1, f"{name} is not its input")
            if (place := memory[name]) is None:
                place, late[name] = _at_address(allocate(name, max(y.nbytes, 1))), tuple(y.shape)
            _viewed(place, self._values[name], tuple(y.shape)).copy_(y)
        return late

    def close(self) -> None:
        self._memory, self._kept = {}, None


def _at_address(x: Tensor) -> Tensor:
    """The bytes from a tensor's address on, whatever its strides."""
    require(
        x.data_ptr() and x.data_ptr() % _ALIGNMENT == 0, f"an address is not aligned to {_ALIGNMENT} bytes"
    )
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _viewed(memory: Tensor | None, value: Value, shape: Dims) -> Tensor:
    require(memory is not None, f"{value.name} has no address")
    assert memory is not None
    return from_memory(memory, value, shape)
