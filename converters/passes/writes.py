"""Refuses a graph that writes in place to a packed weight, or to a view of one.

Such a write goes to a decoded copy. Functionalization would drop it, so this runs before that.
"""

import json
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from trtquant import ops
from trtquant.backend.torch_trt import run_before_decomposition
from trtquant.converters.graph import arguments
from trtquant.stand_in import write_refusal


def register() -> None:
    run_before_decomposition(refuse_writes_to_packed_weights)


def refuse_writes_to_packed_weights(module: GraphModule, settings: Any) -> GraphModule:
    _follow(module, {})
    return module


def _follow(module: GraphModule, aliases: dict[Node, str]) -> None:
    """``aliases`` has the layer's name for each value that may share the memory of its decoded weight."""
    for node in module.graph.nodes:
        if node.target is ops.DEQUANTIZE:
            aliases[node] = json.loads(node.args[-1])["name"].removesuffix(".weight")
        elif node.target is operator.getitem and node.args[0] in aliases:
            aliases[node] = aliases[node.args[0]]
        elif isinstance(node.target, OpOverload):
            for operand, is_written in _aliased_operands(node):
                if operand in aliases and is_written:
                    raise write_refusal(aliases[operand])
                if operand in aliases and not _is_cast(operand, node):
                    aliases[node] = aliases[operand]
        for place, argument in enumerate(node.args):  # A no_grad or autocast block, and then its operands.
            if isinstance(argument, Node) and argument.op == "get_attr":
                block = operator.attrgetter(str(argument.target))(module)
                if isinstance(block, GraphModule):
                    pairs = zip(
                        block.graph.find_nodes(op="placeholder"), node.args[place + 1 :], strict=False
                    )
                    _follow(block, {a: aliases[b] for a, b in pairs if isinstance(b, Node) and b in aliases})


def _aliased_operands(node: Node) -> Iterator[tuple[Node, bool]]:
    """Those that the op's schema says it views or writes, each with whether it writes it."""
    parameters = node.target._schema.arguments  # type: ignore[union-attr]
    given = arguments(node)
    for parameter in parameters:
        if parameter.alias_info is not None:
            value = given.get(parameter.name)
            for operand in value if isinstance(value, list | tuple) else [value]:
                if isinstance(operand, Node):
                    yield operand, parameter.alias_info.is_write


def _is_cast(operand: Node, node: Node) -> bool:
    """``to`` returns its operand only if that has the type already."""
    before, after = operand.meta.get("val"), node.meta.get("val")
    is_view = str(node.target).startswith("aten.view")
    return (
        isinstance(before, Tensor)
        and isinstance(after, Tensor)
        and before.dtype != after.dtype
        and not is_view
    )
