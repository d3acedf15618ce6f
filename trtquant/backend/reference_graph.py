"""A copy of the graph from before its ops were rewritten for TensorRT, which the self-check compares with."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node

COMPUTES = "trtquant_computes"
"""The key of a node's metadata that lists the nodes of the reference graph whose result it computes."""


@dataclass(frozen=True)
class Reference:
    graph: Graph
    constants: Mapping[Node, Any]
    """The model's own tensors, which are shared and not copied."""

    @classmethod
    def of(cls, module: GraphModule) -> tuple["Reference", dict[Node, Node]]:
        """Also returns a map from each node of the module to its copy."""
        graph, copies = Graph(), dict[Node, Node]()
        graph.graph_copy(module.graph, copies)
        for copy in copies.values():  # Torch-TensorRT empties the original's module stack during conversion.
            copy.meta["nn_module_stack"] = dict(copy.meta.get("nn_module_stack", {}))
        reads = graph.find_nodes(op="get_attr")
        return cls(graph, {node: operator.attrgetter(str(node.target))(module) for node in reads}), copies
