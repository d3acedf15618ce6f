"""Lets layers share kernels, where kernel code is a large part of the plan. Seen in TensorRT-RTX 1.6.1.

The builder stores about 140 KB of source code for each kernel that it considers distinct. Two things make
otherwise equal kernels distinct: a scalar constant, such as a calibrated scale, and the depth of a norm in
the residual stream. So in a model with many small layers, each layer gets its calibrated scale as a vector,
or computes its run-time scale from a copy of its input. The residual stream is also copied every few norms,
which resets its depth.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from trtquant.backend.torch_trt import claim, trt
from trtquant.converters.graph import COPIES, RESHAPES, Editor, aten, skipping
from trtquant.converters.net import ITensor, Net
from trtquant.ops import library as ops

_MARK = "trtquant_shares_kernels"
_LEAST_LAYERS, _SMALL_LAYER_BYTES = 16, 4e6
_STREAM_DEPTH = 8


def register() -> None:
    claim(aten.clone.default, _convert_copy, only=lambda node: _MARK in node.meta)


def mark(editor: Editor, packed_bytes: float) -> None:
    """If the model has many small layers, marks them and inserts the copies of the residual stream."""
    layers = editor.nodes(ops.LINEAR)
    if len(layers) < _LEAST_LAYERS or packed_bytes > _SMALL_LAYER_BYTES * len(layers):
        return
    for node in layers:
        node.meta[_MARK] = True
    for node, stream in _deep_sums(editor.graph):
        copy = editor.call(node, aten.clone.default, stream)
        copy.meta[_MARK] = True
        node.replace_input_with(stream, copy)


def as_float32(net: Net, x: ITensor) -> ITensor:
    """The input from which a run-time scale is computed. A marked layer gets a copy."""
    return net.cast(net.copy(x) if _MARK in net.node.meta else x, trt.float32)


def quantize_operands(net: Net, x: ITensor, scale: float, constant: ITensor) -> tuple[ITensor, ITensor]:
    """The input and scale for a quantize layer. A marked layer divides by a vector, and quantizes by 1."""
    if _MARK not in net.node.meta or scale == 1 or x.shape[-1] == -1:
        return x, constant
    divisor = net.floats(torch.full((x.shape[-1],), scale), *[1] * (len(x.shape) - 1), x.shape[-1])
    return net.binary("DIV", net.cast(x, trt.float32), divisor), net.floats(1.0)


def _deep_sums(graph: Graph) -> list[tuple[Node, Node]]:
    """One in every ``_STREAM_DEPTH`` additions of a residual stream, with the operand that is the stream."""
    depths: dict[Node, int] = {}
    found = []
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        value = node.meta["val"]
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1:
            depth_of = {
                source: depths.get(skipping(source, COPIES + RESHAPES), 0) for source in node.all_input_nodes
            }
            stream = max(depth_of, key=depth_of.__getitem__)
            depths[node] = depth_of[stream] % _STREAM_DEPTH + 1
            if depth_of[stream] == _STREAM_DEPTH:
                found.append((node, stream))
    return found


def _convert_copy(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    return Net(ctx, name).copy(args[0])
