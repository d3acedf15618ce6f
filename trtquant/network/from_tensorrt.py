"""Reads a ``tensorrt.INetworkDefinition`` back into the plain list of layers that layers.py defines."""

import ctypes
import functools
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from trtquant.core.errors import SimulationError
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
    translator = _Translator(trt)
    value = translator.value
    layers = [translator.layer(network.get_layer(i)) for i in range(network.num_layers)]
    inputs = tuple(value(network.get_input(i)) for i in range(network.num_inputs))
    outputs = tuple(value(network.get_output(i)) for i in range(network.num_outputs))
    parts = tuple((name, value(x), value(y)) for name, x, y in marks)
    return Network(
        inputs, outputs, in_order(layers, outputs), owner, parts, {name: value(x) for name, x in named}
    )


class _Translator:
    def __init__(self, trt: ModuleType) -> None:
        self.trt = trt
        # Tensor names need not be unique, so the key is the Python object. The bindings return the same
        # object for a tensor as long as a reference to it is held.
        self.values: dict[Any, Value] = {}

    def value(self, tensor: Any) -> Value:
        if tensor not in self.values:
            shape = _dims(tensor.shape)
            if shape is None:
                raise SimulationError(f"TensorRT could not infer the shape of {tensor.name}.")
            self.values[tensor] = Value(tensor.name, tensor.dtype.name, shape)
        return self.values[tensor]

    def layer(self, layer: Any) -> Layer:
        kind, own = attributes_of(self.trt, layer)
        attributes = {name: plain(self.trt, value) for name, value in own.items()}
        inputs = [layer.get_input(i) for i in range(layer.num_inputs)]
        # TensorRT lists attention as an input layer and an output layer. Here they become one.
        if kind == "ATTENTION_OUTPUT":
            inputs = [layer.attention.get_input(i) for i in range(3)]
            inputs += [attributes.pop("mask"), attributes.pop("normalization_quantize_scale")]
        return Layer(
            kind,
            layer.name,
            tuple(None if tensor is None else self.value(tensor) for tensor in inputs),
            tuple(self.value(layer.get_output(i)) for i in range(layer.num_outputs)),
            attributes,
        )


def attributes_of(trt: ModuleType, layer: Any) -> tuple[str, dict[str, Any]]:
    """A layer's kind, and all of its attributes as the bindings give them."""
    kind = trt.ILayer.type.__get__(layer).name
    # The network returns base-class objects. A layer's own attributes appear once its class is set.
    layer.__class__ = _layer_classes(trt).get(kind.replace("_", ""), trt.ILayer)
    source = layer.attention if kind.startswith("ATTENTION") else layer
    source_class: type = type(source)
    return kind, {name: _attribute(source, name) for name in _attribute_names(source_class, trt.ILayer)}


def plain(trt: ModuleType, attribute: Any) -> Any:
    if isinstance(attribute, trt.Dims):
        return _dims(attribute)
    if isinstance(attribute, trt.Permutation):
        return tuple(attribute[i] for i in range(trt.Dims.MAX_DIMS))
    if isinstance(attribute, np.ndarray):
        dtype = _ARRAY_TYPES.get(attribute.dtype.name, attribute.dtype.name.upper())
        return Weights(dtype, attribute.size, attribute.reshape(-1).view(np.uint8).data)
    if isinstance(attribute, trt.Weights):
        return _opaque_weights(attribute)
    if isinstance(attribute, trt.ILoop) or hasattr(attribute, "__members__"):
        return attribute.name
    return attribute


@functools.cache
def _layer_classes(trt: ModuleType) -> dict[str, type]:
    return {name[1:-5].upper(): getattr(trt, name) for name in dir(trt) if name.endswith("Layer")}


@functools.cache
def _attribute_names(cls: type, base: type) -> list[str]:
    """Every attribute of a layer class, so that the simulator can refuse one that it does not know."""
    # An activation's ``type`` overrides the base class's, so this compares the properties and not their
    # names.
    own = [name for name in dir(cls) if getattr(cls, name) is not getattr(base, name, None)]
    return [name for name in own if isinstance(getattr(cls, name), property) and name not in _BOOKKEEPING]


def _attribute(layer: Any, name: str) -> Any:
    try:
        return getattr(layer, name)
    except RuntimeError as error:
        # This is how the bindings report dimensions that are unset.
        if str(error).startswith("Could not get"):
            return None
        raise


def _dims(dims: Any) -> tuple[int, ...] | None:
    """Returns None for unset dimensions, which have a negative length."""
    return None if dims is None or dims.__len__() < 0 else tuple(dims)


class _WeightsStruct(ctypes.Structure):
    """``nvinfer1::Weights``."""

    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


def _opaque_weights(weights: Any) -> Weights:
    """The bindings expose no data for dtypes that NumPy lacks, so this follows the C++ pointer itself.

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
