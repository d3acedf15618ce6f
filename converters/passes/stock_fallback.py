"""Leaves a graph to Torch-TensorRT's own converters when its compile settings rule out packed weights.

A graph with only another library's quantized ops then compiles as it would without trtquant, so importing
trtquant breaks no existing program. A graph with ``trtquant::`` ops has no other converters to fall back on,
so under such settings it is refused.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule, Node

from trtquant.backend.entry_points import is_torch_compile
from trtquant.backend.torch_trt import REFUSED
from trtquant.converters.passes import modelopt_nodes
from trtquant.ops import library as ops


def reason(module: GraphModule, settings: Any) -> str | None:
    """Why this graph is left to Torch-TensorRT, or None if trtquant handles it."""
    if any(node.target in ops.QUANTIZED for node in module.graph.nodes):
        return None
    if is_torch_compile():
        return "torch.compile turns the weights into inputs. Use torch_tensorrt.compile to keep them packed"
    return reason_among(vars(settings))


def reason_among(options: Mapping[str, Any]) -> str | None:
    if not options.get("immutable_weights", True):
        return "Torch-TensorRT cannot refit packed weights. Use immutable_weights=True to keep them packed"
    if options.get("enable_autocast"):
        return "enable_autocast would round the scales. Use model.half() instead to keep the weights packed"
    return None


def leave(module: GraphModule, why: str) -> None:
    """Hands the graph over with a warning. A quantizer that Torch-TensorRT gets wrong stays in PyTorch."""
    warnings.warn(f"trtquant leaves this graph to Torch-TensorRT's own converters: {why}.", stacklevel=1)
    for node in module.graph.nodes:
        if node.target in modelopt_nodes.OPS:
            node.meta[modelopt_nodes.LEFT] = True
            if not _is_stock_format(node):
                node.meta[REFUSED] = "Torch-TensorRT has no converter for this format"


def _is_stock_format(node: Node) -> bool:
    """Torch-TensorRT's converters handle FP8, signed INT8, and NVFP4 in blocks of 16."""
    if node.target is modelopt_nodes.OPS[0]:
        return node.args[2:5] in ((8, 4, False), (8, 0, False))
    return (node.args[1], *node.args[3:7]) == (16, 4, 2, 8, 4)
