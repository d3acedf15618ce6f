"""Refuses a graph that writes in place to a packed weight, or to a view of one.

Such a write would change only a temporary dequantized copy. Functionalization would remove the write without
a trace, so this pass runs before it.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from trtquant.backend.torch_trt import run_before_decomposition
from trtquant.converters.graph import arguments
from trtquant.ops import library as ops
from trtquant.ops.packed_tensor import write_refusal
from trtquant.ops.spec import read_spec


def register() -> None:
    run_before_decomposition(refuse_writes_to_packed_weights)


def refuse_writes_to_packed_weights(module: GraphModule, settings: Any) -> GraphModule:
    _follow(module, {})
    return module


def _follow(module: GraphModule, aliases: dict[Node, str]) -> None:
    """``aliases`` maps each node that may share memory with a dequantized weight to that layer's name."""
    for node in module.graph.nodes:
        if node.target is ops.DEQUANTIZE:
            aliases[node] = read_spec(node.args[-1]).name.removesuffix(".weight")
        elif node.target is operator.getitem and node.args[0] in aliases:
            aliases[node] = aliases[node.args[0]]
        elif isinstance(node.target, OpOverload):
            for operand, is_written in _aliased_operands(node):
                if operand in aliases and is_written:
                    raise write_refusal(aliases[operand])
                if operand in aliases and not _is_cast(operand, node):
                    aliases[node] = aliases[operand]
        # A no_grad or autocast block is a subgraph among a node's arguments, followed by its operands.
        for place, argument in enumerate(node.args):
            if isinstance(argument, Node) and argument.op == "get_attr":
                block = operator.attrgetter(str(argument.target))(module)
                if isinstance(block, GraphModule):
                    inputs = block.graph.find_nodes(op="placeholder")
                    pairs = zip(inputs, node.args[place + 1 :], strict=False)
                    _follow(block, {a: aliases[b] for a, b in pairs if isinstance(b, Node) and b in aliases})


def _aliased_operands(node: Node) -> Iterator[tuple[Node, bool]]:
    """The operands that the op views or writes according to its schema, each with whether it is written."""
    given = arguments(node)
    for parameter in node.target._schema.arguments:  # type: ignore[union-attr]
        if parameter.alias_info is not None:
            for operand in tree_leaves(given[parameter.name]):
                if isinstance(operand, Node):
                    yield operand, parameter.alias_info.is_write


def _is_cast(operand: Node, node: Node) -> bool:
    """The schema of ``to`` says that it may return a view, but it returns a copy if the type changes."""
    before, after = operand.meta.get("val"), node.meta.get("val")
    changes_type = isinstance(before, Tensor) and isinstance(after, Tensor) and before.dtype != after.dtype
    return changes_type and not str(node.target).startswith("aten.view")
