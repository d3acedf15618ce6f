"""Finds, evaluates and adds the constants of an FX graph."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg


class Constants:
    """A node is constant if no input of the graph leads to it. Its name plays no part."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._nodes: set[Node] = set()
        for node in module.graph.nodes:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            is_pure = node.op == "get_attr" or (node.op == "call_function" and not is_random)
            if is_pure and self._nodes.issuperset(node.all_input_nodes):
                self._nodes.add(node)

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node in self._nodes

    def value(self, node: Node) -> Any:
        if isinstance(node.target, str):
            return operator.attrgetter(node.target)(self._module)
        return node.target(*map_arg(node.args, self.value), **map_arg(node.kwargs, self.value))

    def include(self, node: Node) -> None:
        self._nodes.add(node)

    def add(self, tensor: Tensor, like: Node) -> Node:
        """A new buffer, read just before ``like``."""
        index = len(self._module._buffers)
        while hasattr(self._module, name := f"_trtquant{index}"):
            index += 1
        self._module.register_buffer(name, tensor)
        with self._module.graph.inserting_before(like):
            node = self._module.graph.get_attr(name)
        fake_mode = getattr(like.meta.get("val"), "fake_mode", None)
        node.meta["val"] = fake_mode.from_tensor(tensor, static_shapes=True) if fake_mode else tensor
        self.include(node)
        return node
