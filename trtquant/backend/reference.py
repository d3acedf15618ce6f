"""The graph as it was before its ops were rewritten for TensorRT, kept for the self-check."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node

COMPUTES = "trtquant_computes"
"""The key of a node's metadata that lists the reference's nodes whose result it computes."""


@dataclass(frozen=True)
class Reference:
    graph: Graph
    constants: Mapping[Node, Any]
    """The model's own tensors, which this shares."""

    @classmethod
    def of(cls, module: GraphModule) -> tuple["Reference", dict[Node, Node]]:
        """Also gives the copy of each node."""
        graph, copies = Graph(), dict[Node, Node]()
        graph.graph_copy(module.graph, copies)
        for copy in copies.values():  # Torch-TensorRT empties the original's as it converts.
            copy.meta["nn_module_stack"] = dict(copy.meta.get("nn_module_stack", {}))
        reads = graph.find_nodes(op="get_attr")
        return cls(graph, {node: operator.attrgetter(str(node.target))(module) for node in reads}), copies
