"""``cumsum`` as one layer, in graphs that hold packed weights.

Torch-TensorRT makes a loop of it, and a Hugging Face attention mask has one. Given a loop, the builder
decodes every packed weight ahead of it, so scratch memory grows to the size of the dense model.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph

from trtquant.backend.torch_trt import claim, current_node, trt
from trtquant.converters.net import FLOAT_TYPES, ITensor, Net

_CUMSUM = torch.ops.aten.cumsum.default
_TYPES = {**FLOAT_TYPES, torch.int32: trt.int32, torch.int64: trt.int64}
_MARK = "trtquant_cumsum"


def register() -> None:
    claim(_CUMSUM, _convert, only=lambda node: _MARK in node.meta)


def mark(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=_CUMSUM):
        if node.meta["val"].ndim and node.meta["val"].dtype in _TYPES:
            node.meta[_MARK] = True


def _convert(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    net, result = Net(ctx, name), current_node(ctx).meta["val"]
    x = net.cast(net.tensor(args[0]), _TYPES[result.dtype])
    axis = net.constant(torch.tensor(args[1] % result.ndim, dtype=torch.int32), trt.int32, ())
    return net.add("cumulative", x, axis, trt.CumulativeOperation.SUM, False, False)
