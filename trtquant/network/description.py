"""A network and its builder's settings as JSON data, from which ``to_tensorrt`` makes them again.

Unlike the simulator's list, it has every layer in TensorRT's own order, with its name and its tag.
Tensors are numbered: first the network's inputs, and then the outputs of each layer.
"""

import zlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from trtquant.core.errors import BuildError, about
from trtquant.network.from_tensorrt import attributes_of, plain
from trtquant.network.layers import Weights

Data = dict[str, Any]

ATTENTION_LAYERS = ("ATTENTION_INPUT", "ATTENTION_OUTPUT")
INDEXED_SETTINGS = {"memory_pool_limit": "MemoryPoolType", "preview_feature": "PreviewFeature"}
"""The builder's settings that have a getter and a setter, each with the enum that indexes it."""


class Describer:
    def __init__(self, trt: ModuleType) -> None:
        self.trt = trt
        self.buffers: list[memoryview] = []
        """The bytes of the constants, which the description refers to by position. They are not copies."""
        self.numbers: dict[Any, int] = {}
        self._places: dict[tuple[int, int], int] = {}

    def describe(self, network: Any, config: Any, profiles: Sequence[Any]) -> Data:
        inputs = [network.get_input(i) for i in range(network.num_inputs)]
        layers = [network.get_layer(i) for i in range(network.num_layers)]
        tensors = inputs + [layer.get_output(i) for layer in layers for i in range(layer.num_outputs)]
        self.numbers = {tensor: number for number, tensor in enumerate(tensors)}
        dynamic = [x for x in inputs if x.is_shape_tensor or -1 in tuple(x.shape)]
        return {
            "name": network.name,
            "flags": network.flags,
            "inputs": len(inputs),
            "layers": [self._layer(layer) for layer in layers],
            "tensors": [self._tensor(tensor) for tensor in tensors],
            "outputs": [self.numbers[network.get_output(i)] for i in range(network.num_outputs)],
            "profiles": [{x.name: _range(profile, x) for x in dynamic} for profile in profiles],
            "settings": self._settings(config),
        }

    def value(self, value: Any) -> Any:
        """An attribute as JSON data. A dict says what kind of object it stands for."""
        if isinstance(value, self.trt.ITensor):
            return {"tensor": self.numbers[value]}
        if hasattr(value, "__members__"):
            return {"enum": type(value).__name__, "value": int(value)}
        if isinstance(value, float):  # JSON has no infinity, and NaN would not equal itself.
            return {"float": value.hex()}
        value = plain(self.trt, value)
        if isinstance(value, Weights):
            contents = {"buffer": self._buffer(value.data), "crc32": zlib.crc32(value.data)}
            return {"dtype": value.dtype, "count": value.count, **contents}
        if isinstance(value, tuple | list):
            return [self.value(item) for item in value]
        if value is None or isinstance(value, int | str):
            return value
        raise BuildError(f"it holds a {type(value).__name__}, which cannot be sent to the builder's process.")

    def _buffer(self, data: memoryview) -> int | None:
        """Constants that share their memory here will share it there."""
        if not data.nbytes:
            return None
        place = np.frombuffer(data, np.uint8).ctypes.data, data.nbytes
        if place not in self._places:
            self._places[place] = len(self.buffers)
            self.buffers.append(data)
        return self._places[place]

    def _layer(self, layer: Any) -> Data:
        kind, attributes = attributes_of(self.trt, layer)
        source = layer.attention if kind in ATTENTION_LAYERS else layer
        inputs = [source.get_input(i) for i in range(3 if source is not layer else source.num_inputs)]
        with about(layer.name):
            return {
                "kind": kind,
                "name": layer.name,
                "metadata": layer.metadata,
                "inputs": [self.value(tensor) for tensor in inputs],
                "attributes": {name: self.value(value) for name, value in attributes.items()},
                "attention": None if source is layer else {"name": source.name, "metadata": source.metadata},
                "counts": [layer.num_inputs, layer.num_outputs, getattr(layer, "num_ranks", 1)],
            }

    def _tensor(self, tensor: Any) -> Data:
        shape = self.value(tensor.shape)
        axes = range(len(shape)) if tensor.is_network_input else ()
        return {
            "name": tensor.name,
            "dtype": self.value(tensor.dtype),
            "shape": shape,
            "axis_names": [tensor.get_dimension_name(axis) for axis in axes],
            "formats": tensor.allowed_formats,
        }

    def _settings(self, config: Any) -> Data:
        members = {name: getattr(type(config), name) for name in dir(config)}
        names = [name for name, member in members.items() if isinstance(member, property) and member.fset]
        if hasattr(config, "num_compute_capabilities"):
            # TensorRT-RTX has compute capabilities in place of this setting, and reading it is an error.
            names = [name for name in names if name != "hardware_compatibility_level"]
        with about("the builder's configuration"):
            settings: Data = {"attributes": {name: self.value(getattr(config, name)) for name in names}}
        for name, enum in INDEXED_SETTINGS.items():
            indexes = getattr(self.trt, enum).__members__
            settings[name] = {key: getattr(config, f"get_{name}")(index) for key, index in indexes.items()}
        targets = range(getattr(config, "num_compute_capabilities", 0))
        return settings | {
            "compute_capabilities": [self.value(config.get_compute_capability(i)) for i in targets],
            "tactic_sources": config.get_tactic_sources(),
            "num_profiles": config.num_optimization_profiles,
        }


def _range(profile: Any, tensor: Any) -> Data:
    """An input's min, opt and max: of its values if it is a shape tensor, and otherwise of its shape."""
    kind = "shape_input" if tensor.is_shape_tensor else "shape"
    return {"kind": kind, "ends": [list(end) for end in getattr(profile, f"get_{kind}")(tensor.name)]}
