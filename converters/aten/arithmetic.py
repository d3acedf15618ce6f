"""The layers that compute. A converter takes the network, the node, and then the op's arguments."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtquant.backend.torch_trt import trt
from trtquant.converters.graph import aten
from trtquant.converters.net import TYPES, ITensor, Net


def _ranked(net: Net, node: Node, *operands: Any) -> list[ITensor]:
    """TensorRT broadcasts only between tensors of one rank."""
    rank, results = node.meta["val"].ndim, []
    for x in operands:
        missing = rank - len(x.shape)
        if isinstance(x, Tensor):
            x = net.tensor(x.reshape(*[1] * missing, *x.shape) if missing else x)
        elif missing:
            x = net.add("unsqueeze", x, net.constant(torch.arange(missing).int(), trt.int32, (missing,)))
        results.append(x)
    return results


def _binary(op: str, net: Net, node: Node, a: Any, b: Any) -> ITensor:
    return net.binary(op, *_ranked(net, node, a, b))


def _of_sizes(op: str, net: Net, node: Node, a: Any, b: Any) -> ITensor:
    return net.binary(op, net.size(a), net.size(b))


def _modulo(net: Net, node: Node, a: Any, b: Any) -> ITensor:
    a, b = net.size(a), net.size(b)
    return net.binary("SUB", a, net.multiply(net.binary("FLOOR_DIV", a, b), b))


def _reduce(op: str, net: Net, node: Node, x: ITensor, axes: int | Sequence[int], keep: bool) -> ITensor:
    return net.reduce(op, x, [axes] if isinstance(axes, int) else axes, keep=keep)


def _cumsum(net: Net, node: Node, x: ITensor, axis: int) -> ITensor:
    """Torch-TensorRT makes a loop of it, and the builder decodes every packed weight ahead of a loop."""
    along = net.constant(torch.tensor(axis, dtype=torch.int32), trt.int32, ())
    return net.add("cumulative", x, along, trt.CumulativeOperation.SUM, False, False)


def _topk(net: Net, node: Node, x: ITensor, count: Any, axis: int, largest: bool) -> tuple[ITensor, ITensor]:
    op = trt.TopKOperation.MAX if largest else trt.TopKOperation.MIN
    dynamic = None if isinstance(count, int) else net.add("shuffle", net.size(count), reshape_dims=())
    values, layer = net.add("topk", x, op, count if dynamic is None else 1, 1 << axis), net.last
    if dynamic is not None:
        layer.set_input(1, dynamic)
    return values, net.cast(layer.get_output(1), trt.int64)


def _layer_norm(
    net: Net, node: Node, x: Any, sizes: Sequence[int], weight: Any, bias: Any, epsilon: float
) -> ITensor:
    """Torch-TensorRT expands the scale and the bias to the input's shape, and the plan would hold them so."""
    x, weight, bias = _ranked(net, node, x, weight, bias)
    axes = (1 << len(x.shape)) - (1 << (len(x.shape) - len(sizes)))
    return net.add("normalization", x, weight, bias, axes, epsilon=epsilon)


def _group_norm(net: Net, node: Node, x: Any, groups: int, weight: Any, bias: Any, epsilon: float) -> ITensor:
    rank, channels = node.meta["val"].ndim, node.meta["val"].shape[1]
    weight, bias = (net.reshape(net.tensor(t), 1, channels, *[1] * (rank - 2)) for t in (weight, bias))
    axes = (1 << rank) - (4 if groups > 1 else 2)
    return net.add("normalization_v2", net.tensor(x), weight, bias, axes, epsilon=epsilon, num_groups=groups)


def _pool(
    kind: str, net: Net, node: Node, x: ITensor, kernel: Any, stride: Any, padding: Any, *rest: bool
) -> ITensor:
    options = {"average_count_excludes_padding": not rest[1]} if rest else {}
    return net.add(
        "pooling_nd",
        x,
        getattr(trt.PoolingType, kind),
        tuple(kernel),
        stride_nd=tuple(stride),
        padding_nd=tuple(padding),
        **options,
    )


def _resize(net: Net, node: Node, x: ITensor, sizes: Sequence[Any], *rest: Any) -> ITensor:
    options: dict[str, Any] = {"resize_mode": trt.InterpolationMode.NEAREST}
    if len(rest) > 1:
        coordinates = "ALIGN_CORNERS" if rest[0] else "HALF_PIXEL"
        options = {
            "resize_mode": trt.InterpolationMode.LINEAR,
            "coordinate_transformation": getattr(trt.ResizeCoordinateTransformation, coordinates),
        }
    if all(isinstance(size, int) for size in node.meta["val"].shape):
        return net.add("resize", x, shape=tuple(node.meta["val"].shape), **options)
    shape = net.shape([net.axis_size(x, 0), net.axis_size(x, 1), *sizes])
    result = net.add("resize", x, **options)
    net.last.set_input(1, shape)
    return result


_BINARY = {
    aten.add.Tensor: "SUM",
    aten.sub.Tensor: "SUB",
    aten.mul.Tensor: "PROD",
    aten.div.Tensor: "DIV",
    aten.floor_divide.default: "FLOOR_DIV",
    aten.pow.Tensor_Tensor: "POW",
    aten.minimum.default: "MIN",
    aten.maximum.default: "MAX",
    aten.logical_and.default: "AND",
    aten.logical_or.default: "OR",
    aten.logical_xor.default: "XOR",
    aten.eq.Tensor: "EQUAL",
    aten.lt.Tensor: "LESS",
    aten.gt.Tensor: "GREATER",
}
_OF_SIZES = {
    operator.add: "SUM",
    operator.mul: "PROD",
    operator.floordiv: "FLOOR_DIV",
    torch.sym_min: "MIN",
    torch.sym_max: "MAX",
}
_REDUCTIONS = {
    aten.sum.dim_IntList: "SUM",
    aten.mean.dim: "AVG",
    aten.prod.dim_int: "PROD",
    aten.amax.default: "MAX",
    aten.amin.default: "MIN",
}
_POOLS = {
    aten.max_pool2d.default: "MAX",
    aten.max_pool3d.default: "MAX",
    aten.avg_pool2d.default: "AVERAGE",
    aten.avg_pool3d.default: "AVERAGE",
}
CONVERTERS: dict[object, Callable[..., Any]] = {
    **{
        op: functools.partial(convert, name)
        for convert, table in (
            (_binary, _BINARY),
            (_of_sizes, _OF_SIZES),
            (_reduce, _REDUCTIONS),
            (_pool, _POOLS),
        )
        for op, name in table.items()
    },
    operator.mod: _modulo,
    aten.where.self: lambda net, node, *operands: net.add("select", *_ranked(net, node, *operands)),
    aten._to_copy.default: lambda net, node, x: net.cast(x, TYPES[node.meta["val"].dtype]),
    aten.cumsum.default: _cumsum,
    aten.topk.default: _topk,
    aten.layer_norm.default: _layer_norm,
    aten.group_norm.default: _group_norm,
    **dict.fromkeys((aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec), _resize),
    **dict.fromkeys((aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec), _resize),
}
