"""Two ordinary ops whose stock converters do not serve. Only graphs that hold packed weights get ours.

Torch-TensorRT makes a loop of ``cumsum``, and a Hugging Face attention mask has one. Given a loop, the
builder decodes every packed weight ahead of it, so scratch memory grows to the size of the dense model.
Its ``gather``, which BERT's embeddings use, declines dynamic shapes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph

from trtquant.backend.torch_trt import claim, current_node, trt
from trtquant.converters.net import FLOAT_TYPES, ITensor, Net

_TYPES = {**FLOAT_TYPES, torch.int32: trt.int32, torch.int64: trt.int64}
_MARK = "trtquant_plain_op"


def _cumsum(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    net, result = Net(ctx, name), current_node(ctx).meta["val"]
    x = net.cast(net.tensor(args[0]), _TYPES[result.dtype])
    axis = net.constant(torch.tensor(args[1] % result.ndim, dtype=torch.int32), trt.int32, ())
    return net.add("cumulative", x, axis, trt.CumulativeOperation.SUM, False, False)


def _gather(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    net = Net(ctx, name)
    data, index = net.tensor(args[0]), net.tensor(args[2])
    return net.add("gather_v2", data, index, trt.GatherMode.ELEMENT, axis=args[1] % len(data.shape))


_CONVERTERS = {torch.ops.aten.cumsum.default: _cumsum, torch.ops.aten.gather.default: _gather}


def register() -> None:
    for op, convert in _CONVERTERS.items():
        claim(op, convert, only=lambda node: _MARK in node.meta)


def mark(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target in _CONVERTERS and node.meta["val"].ndim and node.meta["val"].dtype in _TYPES:
            node.meta[_MARK] = True
