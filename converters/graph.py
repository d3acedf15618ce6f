"""Helpers that the graph passes share: evaluating an FX graph's constants, and inserting nodes into it."""

import functools
import operator
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trtquant.backend.operands import memory_of, operand_of
from trtquant.formats import QuantizedLayer
from trtquant.ops import library as ops
from trtquant.ops.planning import PlannedLayer

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten._reshape_copy.default)
COPIES = (aten.alias.default, aten.detach.default, aten.clone.default, aten.contiguous.default)
ATTENTION = aten.scaled_dot_product_attention.default
MOVES = (
    *COPIES,
    *RESHAPES,
    aten.expand.default,
    aten.permute.default,
    aten.slice.Tensor,
    aten.unsqueeze.default,
)
"""Ops that only copy, rearrange or select values, and compute nothing."""


class Editor:
    """Edits a graph, and keeps each node's fake value (``meta["val"]``) and the set of constants up to date.

    A node is a constant if it depends on no input of the graph and on no random op. Its name plays no part.
    """

    def __init__(self, module: GraphModule) -> None:
        self._module, self.graph = module, module.graph
        self._constants: set[Node] = set()
        self._buffers: dict[object, str] = {}
        self._operands: dict[Hashable, Node] = {}
        for node in self.graph.nodes:
            self._classify(node)
            if operand := operand_of(node):
                self._operands[memory_of(operand.tensor)] = node
        fakes = (getattr(node.meta.get("val"), "fake_mode", None) for node in self.graph.nodes)
        self.fake_mode: Any = next(filter(None, fakes), None)

    def nodes(self, *targets: object) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "call_function" and node.target in targets]

    def is_constant(self, node: object) -> bool:
        return isinstance(node, Node) and node in self._constants

    def value(self, node: Any) -> Any:
        """Computes a constant node. An argument that is not a node is returned as it is."""

        @functools.cache
        def evaluate(node: Node) -> Any:
            if isinstance(node.target, str):
                return operator.attrgetter(node.target)(self._module)
            return node.target(*map_arg(node.args, evaluate), **map_arg(node.kwargs, evaluate))

        return evaluate(node) if isinstance(node, Node) else node

    def call(self, before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Inserts a call of ``op``. The report attributes it to the same module as ``before``."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args, kwargs)
        values, named = map_arg((args, kwargs), lambda argument: argument.meta["val"])
        # Without the Python dispatcher, some ops would specialize a dynamic size to the example's value.
        with self.fake_mode or nullcontext(), enable_python_dispatcher():
            node.meta["val"] = op(*values, **named)
        node.meta["nn_module_stack"] = dict(before.meta.get("nn_module_stack", {}))
        self._classify(node)
        return node

    def constant(self, before: Node, tensor: Tensor) -> Node:
        """Inserts a node that reads the tensor. A tensor that is inserted twice gets only one buffer."""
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
        """The layer of a ``trtquant::`` linear or dequantize node, or else None.

        Its tensors must be constants, or operands. In the second case the layer has meta tensors.
        """
        if not isinstance(node, Node) or node.target not in (ops.LINEAR, ops.DEQUANTIZE):
            return None
        args: Any = node.args
        tensors = packed_nodes(node)
        if all(operands := [operand_of(tensor) for tensor in tensors]):
            return PlannedLayer.assemble(args[-1], [operand.tensor for operand in filter(None, operands)])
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
        """The shape of ``like``, as the argument for a reshape of ``x``.

        If several sizes are dynamic they are read from ``x``, which must then have the rank of ``like``.
        """
        shape = like.meta["val"].shape
        if sum(not isinstance(size, int) for size in shape) <= 1:
            return [size if isinstance(size, int) else -1 for size in shape]
        return [
            n if isinstance(n, int) else self.call(before, aten.sym_size.int, x, i)
            for i, n in enumerate(shape)
        ]

    def _tensors(self, before: Node, layer: QuantizedLayer) -> list[Node]:
        if layer.weight.is_input:
            return [self._operands[memory_of(tensor)] for tensor in layer.tensors()]
        return [self.constant(before, tensor) for tensor in layer.tensors()]

    def _classify(self, node: Node) -> None:
        is_pure = node.op == "get_attr" or (node.op == "call_function" and not is_random(node))
        if is_pure and self._constants.issuperset(node.all_input_nodes):
            self._constants.add(node)


def _spec(layer: QuantizedLayer, like: PlannedLayer | None) -> str:
    """The JSON argument of a new op, which keeps the target of the layer that it replaces."""
    return PlannedLayer(layer, like.target if like else None).spec()


def packed_nodes(node: Node) -> list[Node]:
    """The tensors of the layer that a ``trtquant::`` linear or dequantize node reads."""
    return list(node.args[1 if node.target is ops.LINEAR else 0])  # type: ignore[arg-type]


def arguments(node: Node) -> dict[str, Any]:
    """The node's arguments by their names in the op's schema, with defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def skipping(node: Any, targets: Sequence[object]) -> Any:
    """Follows first arguments back through these ops, and returns the first node that is not one of them."""
    while isinstance(node, Node) and node.target in targets:
        node = node.args[0]
    return node
