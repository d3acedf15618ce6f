"""The ONNX graph that the writers add their nodes and initializers to."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper

from trtquant.core.errors import BuildError
from trtquant.network.layers import Layer, Network, Value, Weights

OPSET = 24
ONNX_TYPES = {
    "FLOAT": TensorProto.FLOAT,
    "HALF": TensorProto.FLOAT16,
    "BF16": TensorProto.BFLOAT16,
    "INT64": TensorProto.INT64,
    "INT32": TensorProto.INT32,
    "INT8": TensorProto.INT8,
    "UINT8": TensorProto.UINT8,
    "BOOL": TensorProto.BOOL,
    "FP8": TensorProto.FLOAT8E4M3FN,
    "FP4": TensorProto.FLOAT4E2M1,
    "INT4": TensorProto.INT4,
    "E8M0": TensorProto.FLOAT8E8M0,
}
FLOATS = ("FLOAT", "HALF", "BF16")

Operand = Value | str | None
"""A tensor of the network, or the name of one that only the ONNX graph has."""


class Graph:
    def __init__(self, network: Network) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[tuple[TensorProto, memoryview]] = []
        """Each initializer's header, and the network's own bytes for it. ONNX and TensorRT pack them alike.
        """
        self.functions: dict[str, onnx.FunctionProto] = {}
        self.output_shape: tuple[int, ...] = ()
        """The shape that TensorRT inferred for the output of the layer that is being written."""
        self.producers = {value: layer for layer in network.layers for value in layer.outputs}
        self._names = {value: value.name for value in network.inputs}
        self._stored: dict[object, tuple[str, tuple[int, ...]]] = {}

    def name(self, operand: Operand) -> str:
        return self._names[operand] if isinstance(operand, Value) else operand or ""

    def write(self, layer: Layer, writer: Callable[..., str | tuple[str, ...]]) -> None:
        self.output_shape = layer.outputs[0].shape
        names = writer(self, *layer.inputs, **layer.attributes)
        self._names.update(zip(layer.outputs, (names,) if isinstance(names, str) else names, strict=True))

    def name_outputs(self, outputs: Sequence[Value]) -> None:
        """Renames tensors where possible, because the builder may give an Identity node its own kernel."""
        produced, names = {name for node in self.nodes for name in node.output}, dict[str, str]()
        for value in outputs:
            name = self.name(value)
            names[name if name in produced and name not in names else self.add("Identity", name)] = value.name
        for node in self.nodes:
            for field in (node.input, node.output):
                field[:] = [names.get(name, name) for name in field]

    def prune(self, outputs: Sequence[Value]) -> None:
        """Drops unused nodes, such as those that compute a size which turned out to be static."""
        needed, kept = {value.name for value in outputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(node.input)
        self.nodes = kept[::-1]

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        return self.add_many(op, 1, *inputs, **attributes)[0]

    def add_many(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> tuple[str, ...]:
        """The generated names contain a slash, so they cannot clash with the network's inputs and outputs."""
        name = f"{op}/{len(self.nodes)}"
        outputs = tuple(f"{name}:{i}" for i in range(count))
        self.nodes.append(helper.make_node(op, [self.name(x) for x in inputs], outputs, name, **attributes))
        return outputs

    def call(self, function: onnx.FunctionProto, *inputs: Operand, **attributes: Any) -> tuple[str, ...]:
        self.functions[f"{function.domain}.{function.name}"] = function
        count = len(function.output)
        return self.add_many(function.name, count, *inputs, domain=function.domain, **attributes)

    def weights(self, weights: Weights, shape: Sequence[int]) -> str:
        """Stores equal constants once, as a plan does. Only large float ones are shared between shapes."""
        shape = tuple(shape)
        may_differ = weights.dtype in FLOATS and weights.count > 1 << 16
        key = (weights.dtype, hashlib.sha256(weights.data).digest(), None if may_differ else shape)
        if key not in self._stored:
            name = f"constant/{len(self.initializers)}"
            header = TensorProto(name=name, data_type=ONNX_TYPES[weights.dtype], dims=shape)
            self.initializers.append((header, weights.data))
            self._stored[key] = name, shape
        name, stored = self._stored[key]
        return name if stored == shape else self.add("Reshape", name, self.numbers(shape))

    def numbers(self, values: Any, dtype: str = "INT64") -> str:
        array = np.array(values, helper.tensor_dtype_to_np_dtype(ONNX_TYPES[dtype]))
        return self.weights(Weights(dtype, array.size, memoryview(array.tobytes())), array.shape)

    def cast(self, x: Operand, dtype: str) -> str:
        is_that = isinstance(x, Value) and x.dtype == dtype
        return self.name(x) if is_that else self.add("Cast", x, to=ONNX_TYPES[dtype])


def function(text: str, domain: str = "trt") -> onnx.FunctionProto:
    return onnx.parser.parse_function(f'<domain: "{domain}", opset_import: ["": {OPSET}]> {text}')


def expressible(condition: object, what: str) -> None:
    if not condition:
        raise BuildError(
            f"trtquant cannot write {what} as ONNX. Build an engine with trtquant build instead."
        )
