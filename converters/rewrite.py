"""The lowering pass that turns ModelOpt's nodes on weights into our ops, and records each layer.

It runs ahead of constant folding, which would execute those nodes, and they need CUDA.
"""

import dataclasses
import json
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtquant import ops
from trtquant.backend.torch_trt import device_target, run_first
from trtquant.converters import modelopt_nodes, plain_ops
from trtquant.converters.graph_constants import Constants
from trtquant.converters.lowerings import LOWERINGS
from trtquant.errors import InputError, about
from trtquant.formats import QuantizedLayer, QuantizedWeight
from trtquant.planning import PlannedLayer, activation_refusal, plan
from trtquant.readers.modelopt_quantizer import SOURCE, Quantizer, quantized_layer
from trtquant.report import LayerReport, some
from trtquant.target import Target

aten = torch.ops.aten
_META_KEY = "trtquant"


@dataclass
class Record:
    """Lets ``lower`` name the target, where the stock entry point takes the GPU, and read the result."""

    target: Target
    layers: dict[str, LayerReport] = field(default_factory=dict)

    def attach(self, module: GraphModule) -> None:
        module.meta[_META_KEY] = self


def register() -> None:
    run_first(pack_quantized_weights)


def is_quantized(module: GraphModule) -> bool:
    return any(
        node.target in (*modelopt_nodes.OPS, ops.LINEAR, ops.DEQUANTIZE) for node in module.graph.nodes
    )


def packed_layers(module: GraphModule) -> set[str]:
    """The names of the layers whose weights are in the graph."""
    specs = (node.args[-1] for node in module.graph.nodes if node.target in (ops.LINEAR, ops.DEQUANTIZE))
    return {json.loads(spec)["name"] for spec in specs}


def pack_quantized_weights(module: GraphModule, settings: Any) -> GraphModule:
    attached = module.meta.pop(_META_KEY, None)
    if not is_quantized(module):
        return module
    if settings.enable_autocast:
        raise InputError(
            "enable_autocast would round the quantized layers' scales. Use model.half() instead."
        )
    record = attached or Record(device_target(settings))
    with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
        _Rewrite(module, record, replan=attached is not None).run()
    plain_ops.mark(module.graph)
    inexact = [layer for layer in record.layers.values() if not layer.exact]
    if inexact and attached is None:  # The stock entry point returns no report.
        warnings.warn(f"{some([layer.name for layer in inexact])}: {inexact[0].note}", stacklevel=1)
    return module


class _Rewrite:
    def __init__(self, module: GraphModule, record: Record, *, replan: bool) -> None:
        self.module, self.graph, self.record, self.replan = module, module.graph, record, replan
        self.constants = Constants(module)
        self.packed: dict[object, tuple[QuantizedWeight, list[Node]]] = {}

    def run(self) -> None:
        self.graph.eliminate_dead_code()
        for node in list(self.graph.nodes):
            if node.target in (ops.LINEAR, ops.DEQUANTIZE):
                self._prepared(node)
            elif node.target in modelopt_nodes.OPS and node.args[0] in self.constants:
                self._weight(node)
        self.graph.eliminate_dead_code()
        for node in list(self.graph.nodes):
            if node.target in modelopt_nodes.OPS:
                self._activation(node)
        self.graph.eliminate_dead_code()
        self.module.recompile()

    def _prepared(self, node: Node) -> None:
        """The stock entry point honours the target given to ``prepare``; ``lower`` has its own."""
        args: Any = node.args
        tensors = args[1] if node.target is ops.LINEAR else args[0]
        if not all(tensor in self.constants for tensor in tensors):
            return  # The converter explains.
        planned = PlannedLayer.assemble(args[-1], [self.constants.value(tensor) for tensor in tensors])
        if self.replan:
            node.update_arg(len(args) - 1, self._planned(planned.layer))
        else:
            self.record.layers[planned.layer.name] = planned.report()

    def _weight(self, node: Node) -> None:
        name, quantizer = _name(node).removesuffix(".weight_quantizer"), self._quantizer(node)
        operand: Any = node.args[0]
        # A layer that is called twice has two nodes on one parameter.
        origin = operand.target if operand.op == "get_attr" else operand
        key = (origin, quantizer.format, quantizer.block, *quantizer.amax.flatten().tolist())
        if key not in self.packed:
            with about(name):
                weight = quantizer.pack(self.constants.value(operand))
            self.packed[key] = weight, [self.constants.add(tensor, node) for tensor in weight.tensors()]
        weight, tensors = self.packed[key]

        def spec(x: Node | None) -> str:
            for_input = None if x is None else self._quantizer(x)
            with about(name):
                layer = quantized_layer(name, weight, for_input)
            return self._planned(layer)

        for product, x, bias in _products(node):
            if self._is_activation(x):
                self._replace(product, ops.LINEAR, x.args[0], tensors, bias, spec(x))
            else:
                self._replace(product, ops.LINEAR, x, tensors, bias, spec(None))
        for user in [user for user in node.users if not user.users and _is_transpose(user)]:
            self.graph.erase_node(user)
        if node.users:
            self._replace(node, ops.DEQUANTIZE, tensors, node.meta["val"].dtype, spec(self._fed(node)))

    def _fed(self, weight: Node) -> Node | None:
        """The quantized input of the one convolution that reads this weight, which lets the two fuse."""
        user, *others = weight.users
        if others or user.target is not aten.convolution.default:
            return None
        x: Any = user.args[0]
        _, channels, *kernel = weight.meta["val"].shape
        # Transposed, thin or wide, TensorRT-RTX 1.6 would not fuse it, but fold its weight to 16 bits.
        fuses = not user.args[6] and channels >= 8 and max(kernel) <= 5
        return x if fuses and self._is_activation(x) and self._quantizer(x).format == "fp8" else None

    def _activation(self, node: Node) -> None:
        """Left in place where the target can do it: Torch-TensorRT looks for these around attention."""
        name, quantizer = _name(node), self._quantizer(node)
        with about(name):
            activation = quantizer.activation()
        if reason := activation_refusal(activation, self.record.target):
            node.replace_all_uses_with(node.all_input_nodes[0])
            row = LayerReport(name, SOURCE, activation.format, "unquantized", False, note=reason)
        else:
            row = LayerReport(
                name, SOURCE, activation.format, "activation", True, input_format=activation.format
            )
        self.record.layers[name] = row

    def _is_activation(self, node: Node) -> bool:
        return node.target in modelopt_nodes.OPS and node.args[0] not in self.constants

    def _quantizer(self, node: Node) -> Quantizer:
        amax = modelopt_nodes.amax_argument(node.target, node.args)
        value = self.constants.value(amax) if amax in self.constants else None
        with about(_name(node)):
            return modelopt_nodes.quantizer_of(node.target, node.args, value)

    def _replace(self, old: Node, op: Any, *args: Any) -> Node:
        with self.graph.inserting_before(old):
            new = self.graph.call_function(op, args)
        new.meta.update(old.meta)
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)
        if old in self.constants:
            self.constants.include(new)
        return new

    def _planned(self, layer: QuantizedLayer) -> str:
        """Plans and records a layer, and gives its op's spec.

        A layer that is called twice gets one row, unless the two uses differ.
        """
        name, uses = layer.name, 1
        while True:
            planned = plan(layer, self.record.target, LOWERINGS)
            if self.record.layers.setdefault(layer.name, planned.report()) == planned.report():
                return planned.spec()
            uses += 1
            layer = dataclasses.replace(layer, name=f"{name}#{uses}")


def _products(weight: Node) -> list[tuple[Node, Any, Any]]:
    """Each ``linear(x, weight, bias)`` and ``x @ weight.t()``, with its x and bias."""
    found: list[tuple[Node, Any, Any]] = []
    if weight.meta["val"].ndim != 2:
        return found
    for user in weight.users:
        if user.target is aten.linear.default and user.args[1] is weight and user.args[0] is not weight:
            found.append((user, user.args[0], user.args[2] if len(user.args) > 2 else None))
        elif _is_transpose(user):
            found += [
                (product, product.args[0], None)
                for product in user.users
                if product.target in (aten.matmul.default, aten.mm.default) and product.args[0] is not user
            ]
    return found


def _is_transpose(node: Node) -> bool:
    return node.target is aten.permute.default and node.args[1] in ([1, 0], (1, 0))


def _name(node: Node) -> str:
    """The path of the module that made the node. It serves the report and decides nothing."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    is_quantizer = any("Quantizer" in str(kind) for _, kind in node.meta.get("nn_module_stack", {}).values())
    if paths and paths[-1] and is_quantizer:
        return str(paths[-1])
    return ".".join(filter(None, [*paths[-1:], node.name]))
