"""Finds the operands among the inputs of a block's graph, and takes them out of its signature afterwards.

They stay placeholders while the passes run, so that nothing takes them for constants and tries to fold them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from trtquant.backend.operands import OPERAND, Operand, operand_of
from trtquant.converters.graph import COPIES, packed_nodes, skipping
from trtquant.core.errors import InputError
from trtquant.ops import library as ops
from trtquant.ops.spec import read_spec


def mark(module: GraphModule, paths: Sequence[str]) -> None:
    """Marks the tensors of packed weights, and each calibrated scale that a layer may come to hold."""
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), paths, strict=True))
    found: list[Node] = []
    for node in module.graph.nodes:
        if node.target in (ops.LINEAR, ops.DEQUANTIZE):
            parts = [skipping(part, COPIES) for part in packed_nodes(node)]
            if all(part in inputs and _is_fixed(part) for part in parts):
                _replace_parts(node, parts)
                found += parts
            elif any(part in inputs for part in parts):
                raise InputError(
                    f"{read_spec(node.args[-1]).name}: the tensors of its packed weight must all be inputs "
                    "of the block, with fixed shapes. Do not change them in the block's forward."
                )
        elif node.target is ops.QUANTIZE and (scale := node.args[1]) in inputs and _is_fixed(scale):
            value = scale.meta["val"]
            found += [scale] if value.dtype == torch.float32 and value.numel() == 1 else []
    for node in found:
        value = node.meta["val"]
        node.meta[OPERAND] = Operand(inputs[node], torch.empty(value.shape, dtype=value.dtype, device="meta"))
    module.graph.eliminate_dead_code()


def move_to_cpu(module: GraphModule) -> None:
    """A network is the same for any device, and folding its constants on the CPU needs no GPU."""
    cpu = torch.device("cpu")

    def moved(value: Any) -> Any:
        if isinstance(value, FakeTensor) and value.fake_device != cpu:
            value = value.detach()  # The program keeps its own fake tensors.
            value.fake_device = cpu
        return cpu if isinstance(value, torch.device) else value

    for node in module.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
        if "val" in node.meta:
            node.meta["val"] = pytree.tree_map(moved, node.meta["val"])
    for node in module.graph.find_nodes(op="get_attr"):
        owner, _, name = node.target.rpartition(".")
        constant = getattr(holder := module.get_submodule(owner), name)
        if isinstance(constant, torch.Tensor) and constant.device != cpu:
            delattr(holder, name)
            holder.register_buffer(name, constant.detach().cpu())


def detach(module: GraphModule, leaves: dict[str, Any]) -> dict[str, Any]:
    """Makes packed weights read attributes instead, and erases the inputs that are then left unused.

    Returns the leaves of the call that remain. An unused input stays if a guard may speak of its size.
    """
    graph = module.graph
    for node in list(graph.nodes):
        if node.target in (ops.LINEAR, ops.DEQUANTIZE) and all(map(operand_of, packed_nodes(node))):
            _replace_parts(node, [_attribute(module, node, part) for part in packed_nodes(node)])
    kept = {}
    for node, (path, leaf) in zip(graph.find_nodes(op="placeholder"), leaves.items(), strict=True):
        if node.users or not _is_fixed(node):
            kept[path] = leaf
        else:
            graph.erase_node(node)
    return kept


def _attribute(module: GraphModule, before: Node, part: Node) -> Node:
    module.register_buffer(name := f"_operand_{part.name}", part.meta[OPERAND].tensor)
    with module.graph.inserting_before(before):
        node = module.graph.get_attr(name)
    node.meta = {key: part.meta[key] for key in ("val", OPERAND)}
    return node


def _replace_parts(node: Node, parts: list[Node]) -> None:
    node.update_arg(1 if node.target is ops.LINEAR else 0, parts)


def _is_fixed(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)
