"""Reads a ``tensorrt.INetworkDefinition`` back into the plain layer list."""

import ctypes
import dataclasses
import functools
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from trtquant.errors import SimulationError
from trtquant.network.layers import Layer, Network, Value, Weights, in_order

_BITS = {"FP4": 4, "INT4": 4, "FP8": 8, "E8M0": 8, "BF16": 16}
_BOOKKEEPING = ("name", "metadata", "num_inputs", "num_outputs", "is_alpha_beta_int64")
_ARRAY_TYPES = {"float32": "FLOAT", "float16": "HALF"}


def read_network(
    trt: ModuleType,
    network: Any,
    owner: object,
    marks: Iterable[tuple[str, Any, Any]] = (),
    named: Iterable[tuple[str, Any]] = (),
) -> Network:
    reader = _Reader(trt)
    return dataclasses.replace(
        reader.read(network, owner),
        marks=tuple((name, reader.value(x), reader.value(y)) for name, x, y in marks),
        named={name: reader.value(x) for name, x in named},
    )


class _Reader:
    def __init__(self, trt: ModuleType) -> None:
        self.trt = trt
        self.classes = {name[1:-5].upper(): getattr(trt, name) for name in dir(trt) if name.endswith("Layer")}
        # Keyed by the binding's object, which stays the same while it is held. Names need not be unique.
        self.values: dict[Any, Value] = {}

    def read(self, network: Any, owner: object) -> Network:
        layers = [self.layer(network.get_layer(i)) for i in range(network.num_layers)]
        inputs = tuple(self.value(network.get_input(i)) for i in range(network.num_inputs))
        outputs = tuple(self.value(network.get_output(i)) for i in range(network.num_outputs))
        return Network(inputs, outputs, in_order(layers, outputs), owner)

    def value(self, tensor: Any) -> Value:
        if tensor not in self.values:
            shape = _dims(tensor.shape)
            if shape is None:
                raise SimulationError(f"TensorRT could not infer the shape of {tensor.name}.")
            self.values[tensor] = Value(tensor.name, tensor.dtype.name, shape)
        return self.values[tensor]

    def layer(self, layer: Any) -> Layer:
        kind = self.trt.ILayer.type.__get__(layer).name
        # The network hands out base-class objects; the attributes appear once the class is set.
        layer.__class__ = self.classes.get(kind.replace("_", ""), self.trt.ILayer)
        source = layer.attention if kind.startswith("ATTENTION") else layer
        source_class: type = type(source)
        names = _attribute_names(source_class, self.trt.ILayer)
        attributes = {name: self.plain(_attribute(source, name)) for name in names}
        inputs = [layer.get_input(i) for i in range(layer.num_inputs)]
        if kind == "ATTENTION_OUTPUT":  # The two halves make one layer.
            inputs = [source.get_input(i) for i in range(3)]
            inputs += [attributes.pop("mask"), attributes.pop("normalization_quantize_scale")]
        return Layer(
            kind,
            layer.name,
            tuple(None if tensor is None else self.value(tensor) for tensor in inputs),
            tuple(self.value(layer.get_output(i)) for i in range(layer.num_outputs)),
            attributes,
        )

    def plain(self, attribute: Any) -> Any:
        if isinstance(attribute, self.trt.Dims):
            return _dims(attribute)
        if isinstance(attribute, self.trt.Permutation):
            return tuple(attribute[i] for i in range(self.trt.Dims.MAX_DIMS))
        if isinstance(attribute, np.ndarray):
            dtype = _ARRAY_TYPES.get(attribute.dtype.name, attribute.dtype.name.upper())
            return Weights(dtype, attribute.size, attribute.reshape(-1).view(np.uint8).data)
        if isinstance(attribute, self.trt.Weights):
            return _opaque_weights(attribute)
        if isinstance(attribute, self.trt.ILoop) or hasattr(attribute, "__members__"):
            return attribute.name
        return attribute


@functools.cache
def _attribute_names(cls: type, base: type) -> list[str]:
    """All of them, so that the simulator can refuse one that it does not know."""
    # An activation's ``type`` hides the base class's, so it is the objects that are compared.
    own = [name for name in dir(cls) if getattr(cls, name) is not getattr(base, name, None)]
    return [name for name in own if isinstance(getattr(cls, name), property) and name not in _BOOKKEEPING]


def _attribute(layer: Any, name: str) -> Any:
    try:
        return getattr(layer, name)
    except RuntimeError as error:
        if str(error).startswith("Could not get"):  # How the bindings say that dimensions are unset.
            return None
        raise


def _dims(dims: Any) -> tuple[int, ...] | None:
    """None for dimensions that are unset, which have a negative length."""
    return None if dims is None or dims.__len__() < 0 else tuple(dims)


class _WeightsStruct(ctypes.Structure):
    """``nvinfer1::Weights``."""

    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


def _opaque_weights(weights: Any) -> Weights:
    """The bindings show no data for types that NumPy lacks, so this follows the pointer itself.

    A pybind11 object holds the address of its C++ value right after the Python object header.
    """
    dtype, count = weights.dtype.name, weights.size
    if count == 0:
        return Weights(dtype, 0, memoryview(b""))
    if type(type(weights)).__name__ == "pybind11_type" and dtype in _BITS:
        address = ctypes.c_void_p.from_address(id(weights) + object.__basicsize__).value
        struct = _WeightsStruct.from_address(address or 0)
        if (struct.type, struct.count) == (int(weights.dtype), count):
            size = -(-count * _BITS[dtype] // 8)
            return Weights(dtype, count, memoryview((ctypes.c_uint8 * size).from_address(struct.values)))
    raise SimulationError(f"the simulator cannot read {dtype} constants through these TensorRT bindings.")
