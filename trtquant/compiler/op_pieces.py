"""For the self-check: cuts a network and its reference graph into matching pieces, mostly of one op each."""

import json
import math
import operator
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from trtquant.backend.definition import described
from trtquant.backend.operands import operand_of
from trtquant.backend.reference_graph import Reference
from trtquant.backend.symbols import NUMBERS, Point, symbols_in, value_at
from trtquant.network.layers import Layer, Network, Value, in_order
from trtquant.network.simulator import simulate
from trtquant.network.values import TORCH_TYPES, from_memory
from trtquant.ops import library as ops

aten = torch.ops.aten
PRODUCTS = (
    *(aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default, aten.addmm.default),
    *(aten.baddbmm.default, aten.convolution.default, aten.scaled_dot_product_attention.default, ops.LINEAR),
)
# For PyTorch and the simulator together, on one core: seconds per value and per multiplication, and bytes.
_VALUE_SECONDS, _PRODUCT_SECONDS, _VALUE_BYTES = 2e-8, 1e-10, 24


@dataclass(frozen=True, eq=False)
class Piece:
    """The nodes of the reference graph between tensors that the network has too."""

    nodes: tuple[Node, ...]
    """In the graph's order. The last one gives the piece's result."""
    inputs: tuple[Node, ...]
    """The tensors that the piece reads."""

    @property
    def op(self) -> Node:
        last: Any = self.nodes[-1]
        node: Node = last.args[0] if last.target is operator.getitem else last
        return node

    @property
    def name(self) -> str:
        return described(self.op)

    @cached_property
    def key(self) -> Hashable:
        """Equal for two pieces that differ only in their weights' values, so that one can stand for both."""
        places = {node: place for place, node in enumerate((*self.inputs, *self.nodes))}

        def outline(argument: Any) -> Any:
            if isinstance(argument, Node):
                return places.get(argument), _outline(argument.meta.get("val"))
            is_spec = isinstance(argument, str) and argument.startswith("{")
            return (
                json.loads(argument, parse_float=lambda _: 0, object_hook=_unnamed) if is_spec else argument
            )

        calls = (node for node in self.nodes if node.op == "call_function")
        return repr([(node.target, map_aggregate((node.args, node.kwargs), outline)) for node in calls])

    @cached_property
    def _symbols(self) -> set[Any]:
        return symbols_in([*self.nodes, *(source for node in self.nodes for source in node.all_input_nodes)])

    @property
    def is_dynamic(self) -> bool:
        return bool(self._symbols)

    @property
    def reads_operands(self) -> bool:
        return any(map(operand_of, self.nodes))

    def is_sized_by(self, point: Point) -> bool:
        """Whether all its sizes follow from the inputs' sizes, and none depends on data."""
        return self._symbols.issubset(point)

    def cost(self, point: Point) -> tuple[float, int]:
        """The seconds and bytes that comparing this piece takes, estimated from its shapes."""
        values = sum(_count(node, point) for node in (*self.inputs, *self.nodes) if not operand_of(node))
        products = 0
        for node in self.nodes:
            if node.target in PRODUCTS:
                further_values, further_products = _work(node, point)
                values, products = values + further_values, products + further_products
        return values * _VALUE_SECONDS + products * _PRODUCT_SECONDS, values * _VALUE_BYTES


def size_at(size: Any, point: Point) -> Any:
    return value_at(size.node.expr, point) if isinstance(size, NUMBERS) else size


def _count(node: Node, point: Point) -> int:
    value = node.meta.get("val")
    return math.prod(size_at(size, point) for size in value.shape) if isinstance(value, Tensor) else 0


def _work(node: Node, point: Point) -> tuple[int, int]:
    """For a matmul, convolution or attention: its temporary values, and its multiplications."""
    tensors = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), Tensor)]
    first, result = tensors[0].meta["val"].shape, _count(node, point)
    if node.target is aten.scaled_dot_product_attention.default:
        keys = size_at(node.args[1].meta["val"].shape[-2], point)  # type: ignore[union-attr]
        return result // max(size_at(first[-1], point), 1) * keys, 2 * result * keys
    if node.target is aten.convolution.default:
        return 0, result * math.prod(node.args[1].meta["val"].shape[1:])  # type: ignore[union-attr]
    if node.target in (aten.addmm.default, aten.baddbmm.default):
        first = node.args[1].meta["val"].shape  # type: ignore[union-attr]
    inner = size_at(first[-1], point)
    return inner * node.meta["val"].shape[-1] if node.target is ops.LINEAR else 0, result * inner


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, *map(_outline, value.shape)
    return (
        value.node.expr if isinstance(value, NUMBERS) else value if isinstance(value, int | float) else None
    )


def _unnamed(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != "name"}


class Pieces:
    """A piece ends at each tensor of the reference that depends on an input and that the network has too."""

    def __init__(
        self,
        reference: Reference,
        network: Network,
        names: Mapping[Node, str | None],
        operands: Mapping[str, str],
    ) -> None:
        self._network, self._graph = network, reference.graph
        self._producers = {value: layer for layer in network.layers for value in layer.outputs}
        inputs = {value.name: value for value in network.inputs}
        self.varying: set[Node] = set()
        self.values: dict[Node, Value] = {}
        for node in self._graph.nodes:
            if node.op == "placeholder" or not self.varying.isdisjoint(node.all_input_nodes):
                self.varying.add(node)
                value = inputs.get(names[node] or "") if node in names else network.named.get(node.name)
                is_there = value in self._producers or value in inputs.values()
                if value is not None and is_there and isinstance(node.meta.get("val"), Tensor):
                    self.values[node] = value
        self._nodes = {value: node for node, value in reversed(self.values.items())}
        by_path = {operand.path: node for node in names if (operand := operand_of(node))}
        self._operands = {inputs[name]: by_path[path] for name, path in operands.items()}
        self._nodes |= self._operands
        self._order = {node: place for place, node in enumerate(self._graph.nodes)}

    def __iter__(self) -> Iterator[Piece]:
        return (self.ending_at(node) for node in self.values if node.op != "placeholder")

    def ending_at(self, last: Node) -> Piece:
        inside, inputs, stack = {last}, dict[Node, None](), [last]
        while stack:
            for source in stack.pop().all_input_nodes:
                if source in self.values:
                    inputs[source] = None
                elif source not in inside and not isinstance(source.meta.get("val"), NUMBERS):
                    inside.add(source)
                    stack.append(source)
        return Piece(tuple(sorted(inside, key=self._order.__getitem__)), tuple(inputs))

    def network_of(self, piece: Piece) -> tuple[Network, list[Node]]:
        """The piece's TensorRT layers, and any other tensors that they read, such as an input's shape."""
        result, fed = self.values[piece.nodes[-1]], {self.values[node] for node in piece.inputs}
        layers, others, stack = dict[Layer, None](), dict[Value, None](), [result]
        while stack:
            value = stack.pop()
            if value not in fed and value not in self._producers:
                others[value] = None
            elif value not in fed and (layer := self._producers[value]) not in layers:
                layers[layer] = None
                stack += filter(None, layer.inputs)
        network = Network((*fed, *others), (result,), in_order(layers, [result]), self._network.owner)
        return network, [self._nodes[value] for value in others]

    def is_only_measured(self, node: Node, network: Network) -> bool:
        """Whether these layers read nothing of this tensor but its shape."""
        value = self.values.get(node)
        readers = {layer.kind for layer in network.layers if value in layer.inputs}
        return value is not None and not operand_of(node) and readers == {"SHAPE"}

    def simulated(self, network: Network, tensors: Mapping[Node, Tensor]) -> Tensor:
        """Runs a piece's layers on the simulator. Inputs go by position, since names need not be unique."""
        given = {self.values.get(node): x for node, x in tensors.items()}
        measured = {self.values[node] for node in tensors if self.is_only_measured(node, network)}
        fed = [
            from_memory(tensors[self._operands[value]], value, value.shape)
            if value in self._operands
            else torch.zeros((), dtype=TORCH_TYPES[value.dtype]).expand(given[value].shape)
            if value in measured
            else given[value].to(TORCH_TYPES[value.dtype], copy=True)
            for value in network.inputs
        ]
        (result,) = simulate(network, fed).values()
        return result
