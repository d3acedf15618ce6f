"""Ordinary ops whose stock converters do not serve. Only graphs that hold packed weights get ours.

Torch-TensorRT makes a loop of ``cumsum``, and a Hugging Face attention mask has one. Given a loop, the
builder decodes every packed weight ahead of it, so scratch memory grows to the size of the dense model.
Its ``gather``, which BERT's embeddings use, declines dynamic shapes, and its ``split``, which FLUX's
attention uses, fails on them. With dynamic shapes its ``slice`` and ``expand`` take dozens of layers each,
and the builder's time grows faster than their number.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from trtquant.backend.torch_trt import claim, current_node, trt
from trtquant.converters.graph import aten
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


def _split(ctx: Any, args: Sequence[Any], name: str) -> list[ITensor]:
    net, x = Net(ctx, name), args[0]
    axis = _split_axis(current_node(ctx))
    start, parts = net.size(0), []
    for size in map(net.size, args[1]):
        parts.append(net.narrow(x, axis, start, size))
        start = net.plus(start, size)
    return parts


def _split_axis(node: Node) -> int:
    args: Any = (*node.args, node.kwargs.get("dim", 0))
    return int(args[2] % args[0].meta["val"].ndim)


def _window(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    net, spans = Net(ctx, name), _static_spans(current_node(ctx))
    x = net.tensor(args[0])
    if not spans:
        return x
    return net.add("slice", x, *zip(*spans.values(), strict=True), axes=tuple(spans))


def _static_spans(node: Node) -> dict[int, tuple[int, int, int]] | None:
    """The start, size and stride along each axis that a slice or an expand changes, if all are known."""
    args: list[Any] = list(node.args[1:])
    before, after = node.all_input_nodes[0].meta["val"].shape, node.meta["val"].shape
    if len(before) != len(after) or node.kwargs:
        return None
    changed = [axis for axis, size in enumerate(after) if str(size) != str(before[axis])]
    if node.target is aten.expand.default or not changed:
        is_static = all(isinstance(after[axis], int) and after[axis] for axis in changed)
        return {axis: (0, after[axis], 0) for axis in changed} if is_static else None
    axis, *bounds = (*args, None, None, None, None)[:4]
    axis = (axis or 0) % len(before)
    if not isinstance(before[axis], int) or any(isinstance(bound, Node) for bound in bounds):
        return None
    taken = range(before[axis])[slice(*bounds)]
    return {axis: (taken.start, len(taken), taken.step)} if taken else None


_CONVERTERS: dict[object, Callable[[Any, Sequence[Any], str], Any]] = {
    aten.cumsum.default: _cumsum,
    aten.gather.default: _gather,
    aten.split_with_sizes.default: _split,
    aten.slice.Tensor: _window,
    aten.expand.default: _window,
}


def register() -> None:
    for op, convert in _CONVERTERS.items():
        claim(op, convert, only=lambda node: _MARK in node.meta and _is_ours(node))


def mark(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target in _CONVERTERS:
            node.meta[_MARK] = True


def _is_ours(node: Node) -> bool:
    value = node.meta["val"]
    if node.target is aten.split_with_sizes.default:
        return not all(isinstance(part.shape[_split_axis(node)], int) for part in value)
    if _CONVERTERS[node.target] is _window:
        return not all(isinstance(size, int) for size in value.shape) and _static_spans(node) is not None
    return bool(value.ndim) and value.dtype in _TYPES
