"""Finds and evaluates the constants of an FX graph, and puts our ops into it."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trtquant import ops
from trtquant.formats import QuantizedLayer
from trtquant.planning import PlannedLayer

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten._reshape_copy.default)
COPIES = (aten.alias.default, aten.detach.default, aten.clone.default, aten.contiguous.default)


class Editor:
    """A node is constant if no input of the graph leads to it. Its name plays no part."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self.graph = module, module.graph
        self._constants: set[Node] = set()
        self._buffers: dict[object, str] = {}
        for node in self.graph.nodes:
            self._classify(node)
        fakes = (getattr(node.meta.get("val"), "fake_mode", None) for node in self.graph.nodes)
        self.fake_mode: Any = next(filter(None, fakes), None)

    def nodes(self, *targets: object) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "call_function" and node.target in targets]

    def is_constant(self, node: object) -> bool:
        return isinstance(node, Node) and node in self._constants

    def value(self, node: Any) -> Any:
        """Of a constant node. Anything else stands for itself."""
        if not isinstance(node, Node):
            return node
        values: dict[Node, Any] = {}

        def evaluate(node: Node) -> Any:
            if node not in values:
                if isinstance(node.target, str):
                    values[node] = operator.attrgetter(node.target)(self._module)
                else:
                    values[node] = node.target(
                        *map_arg(node.args, evaluate), **map_arg(node.kwargs, evaluate)
                    )
            return values[node]

        return evaluate(node)

    def call(self, before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """A new node, which the report takes for part of the same module as ``before``."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args, kwargs)
        values, named = map_arg((args, kwargs), lambda argument: argument.meta["val"])
        # Without the Python dispatcher, some ops would fix a dynamic size at its example.
        with self.fake_mode or nullcontext(), enable_python_dispatcher():
            node.meta["val"] = op(*values, **named)
        node.meta["nn_module_stack"] = dict(before.meta.get("nn_module_stack", {}))
        self._classify(node)
        return node

    def constant(self, before: Node, tensor: Tensor) -> Node:
        """The same memory always becomes the same buffer."""
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if key not in self._buffers:
            index = len(self._module._buffers)
            while hasattr(self._module, name := f"_trtquant{index}"):
                index += 1
            self._module.register_buffer(name, tensor)
            self._buffers[key] = name
        with self.graph.inserting_before(before):
            node = self.graph.get_attr(self._buffers[key])
        node.meta["val"] = (
            self.fake_mode.from_tensor(tensor, static_shapes=True) if self.fake_mode else tensor
        )
        self._classify(node)
        return node

    def replace(self, old: Node, new: Node) -> Node:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)
        return new

    def planned(self, node: object) -> PlannedLayer | None:
        """Of one of our nodes whose weight is a constant."""
        if not isinstance(node, Node) or node.target not in (ops.LINEAR, ops.DEQUANTIZE):
            return None
        args: Any = node.args
        tensors = args[1] if node.target is ops.LINEAR else args[0]
        if not all(map(self.is_constant, tensors)):
            return None
        return PlannedLayer.assemble(args[-1], [self.value(tensor) for tensor in tensors])

    def dequantize(
        self, before: Node, layer: QuantizedLayer, dtype: torch.dtype, like: PlannedLayer | None = None
    ) -> Node:
        return self.call(before, ops.DEQUANTIZE, self._tensors(before, layer), dtype, _spec(layer, like))

    def linear(
        self, before: Node, x: Node, layer: QuantizedLayer, bias: Any, like: PlannedLayer | None = None
    ) -> Node:
        return self.call(before, ops.LINEAR, x, self._tensors(before, layer), bias, _spec(layer, like))

    def cast(self, before: Node, x: Node, dtype: torch.dtype) -> Node:
        return x if x.meta["val"].dtype == dtype else self.call(before, aten._to_copy.default, x, dtype=dtype)

    def size(self, before: Node, x: Node, axis: int) -> Any:
        size = x.meta["val"].shape[axis]
        return size if isinstance(size, int) else self.call(before, aten.sym_size.int, x, axis)

    def sizes(self, before: Node, x: Node, like: Node) -> list[Any]:
        """The shape of ``like``, for a reshape of x. Where it is dynamic, the two have the same rank."""
        shape = like.meta["val"].shape
        if sum(not isinstance(size, int) for size in shape) <= 1:
            return [size if isinstance(size, int) else -1 for size in shape]
        return [
            n if isinstance(n, int) else self.call(before, aten.sym_size.int, x, i)
            for i, n in enumerate(shape)
        ]

    def _tensors(self, before: Node, layer: QuantizedLayer) -> list[Node]:
        return [self.constant(before, tensor) for tensor in layer.tensors()]

    def _classify(self, node: Node) -> None:
        is_pure = node.op == "get_attr" or (node.op == "call_function" and not is_random(node))
        if is_pure and self._constants.issuperset(node.all_input_nodes):
            self._constants.add(node)


def _spec(layer: QuantizedLayer, like: PlannedLayer | None) -> str:
    return (PlannedLayer(layer) if like is None else PlannedLayer(layer, like.target, like.prefer)).spec()


def arguments(node: Node) -> dict[str, Any]:
    """By name, with the defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def skipping(node: Any, targets: Sequence[object]) -> Any:
    """The first node up the chain of first arguments that is none of these ops."""
    while isinstance(node, Node) and node.target in targets:
        node = node.args[0]
    return node


def module_path(node: Node) -> str:
    """Of the module that made the node. It serves the report and decides nothing."""
    return next((str(path) for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")
