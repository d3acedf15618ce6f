"""Converters for the ops that compute: elementwise ops, reductions, norms, pooling and resizing."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtquant.backend.torch_trt import trt
from trtquant.converters.graph import aten
from trtquant.converters.net import TYPES, ITensor, Net


def _ranked(net: Net, *operands: Any) -> list[ITensor]:
    """Gives each operand the rank of the node's result. A constant is reshaped in PyTorch, with no layer."""
    rank = net.node.meta["val"].ndim
    return [
        net.tensor(x[(None,) * (rank - x.ndim)]) if isinstance(x, Tensor) else net.with_rank(x, rank)
        for x in operands
    ]


def _binary(op: str, net: Net, a: Any, b: Any) -> ITensor:
    return net.binary(op, *_ranked(net, a, b))


def _size_arithmetic(op: str, net: Net, a: Any, b: Any) -> ITensor:
    return net.binary(op, net.size(a), net.size(b))


def _modulo(net: Net, a: Any, b: Any) -> ITensor:
    a, b = net.size(a), net.size(b)
    return net.binary("SUB", a, net.multiply(net.binary("FLOOR_DIV", a, b), b))


def _reduce(op: str, net: Net, x: ITensor, axes: int | Sequence[int], keep: bool) -> ITensor:
    return net.reduce(op, x, [axes] if isinstance(axes, int) else axes, keep=keep)


def _cumsum(net: Net, x: ITensor, axis: int) -> ITensor:
    """Torch-TensorRT would emit a loop, and TensorRT-RTX 1.6 dequantizes every weight ahead of a loop."""
    along = net.literal(torch.tensor(axis, dtype=torch.int32))
    return net.add("cumulative", x, along, trt.CumulativeOperation.SUM, False, False)


def _topk(net: Net, x: ITensor, count: Any, axis: int, largest: bool) -> tuple[ITensor, ITensor]:
    op = trt.TopKOperation.MAX if largest else trt.TopKOperation.MIN
    dynamic = None if isinstance(count, int) else net.add("shuffle", net.size(count), reshape_dims=())
    values = net.add("topk", x, op, count if dynamic is None else 1, 1 << axis, inputs={1: dynamic})
    return values, net.cast(net.last.get_output(1), trt.int64)


def _layer_norm(net: Net, x: Any, sizes: Sequence[int], weight: Any, bias: Any, epsilon: float) -> ITensor:
    """Torch-TensorRT would expand the weight and bias to the input's shape, and store that in the plan."""
    x, weight, bias = _ranked(net, x, weight, bias)
    axes = (1 << len(x.shape)) - (1 << (len(x.shape) - len(sizes)))
    return net.add("normalization", x, weight, bias, axes, epsilon=epsilon)


def _group_norm(net: Net, x: Any, groups: int, weight: Any, bias: Any, epsilon: float) -> ITensor:
    rank, channels = net.node.meta["val"].ndim, net.node.meta["val"].shape[1]
    weight, bias = (net.reshape(net.tensor(t), 1, channels, *[1] * (rank - 2)) for t in (weight, bias))
    axes = (1 << rank) - (4 if groups > 1 else 2)
    return net.add("normalization_v2", net.tensor(x), weight, bias, axes, epsilon=epsilon, num_groups=groups)


def _pool(kind: str, net: Net, x: ITensor, kernel: Any, stride: Any, padding: Any, *rest: bool) -> ITensor:
    options: dict[str, Any] = {"stride_nd": tuple(stride), "padding_nd": tuple(padding)}
    if rest:  # An average pool also has ceil_mode and count_include_pad.
        options["average_count_excludes_padding"] = not rest[1]
    return net.add("pooling_nd", x, getattr(trt.PoolingType, kind), tuple(kernel), **options)


def _resize(net: Net, x: ITensor, sizes: Sequence[Any], *rest: Any) -> ITensor:
    options: dict[str, Any] = {"resize_mode": trt.InterpolationMode.NEAREST}
    if len(rest) > 1:  # Only the linear modes have align_corners, which comes before the scale factors.
        coordinates = "ALIGN_CORNERS" if rest[0] else "HALF_PIXEL"
        options = {
            "resize_mode": trt.InterpolationMode.LINEAR,
            "coordinate_transformation": getattr(trt.ResizeCoordinateTransformation, coordinates),
        }
    if all(isinstance(size, int) for size in net.node.meta["val"].shape):
        return net.add("resize", x, shape=tuple(net.node.meta["val"].shape), **options)
    shape = net.shape([net.axis_size(x, 0), net.axis_size(x, 1), *sizes])
    return net.add("resize", x, inputs={1: shape}, **options)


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
_SIZE_ARITHMETIC = {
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
    **{op: functools.partial(_binary, name) for op, name in _BINARY.items()},
    **{op: functools.partial(_size_arithmetic, name) for op, name in _SIZE_ARITHMETIC.items()},
    **{op: functools.partial(_reduce, name) for op, name in _REDUCTIONS.items()},
    **{op: functools.partial(_pool, name) for op, name in _POOLS.items()},
    operator.mod: _modulo,
    aten.where.self: lambda net, *operands: net.add("select", *_ranked(net, *operands)),
    aten._to_copy.default: lambda net, x: net.cast(x, TYPES[net.node.meta["val"].dtype]),
    aten.cumsum.default: _cumsum,
    aten.topk.default: _topk,
    aten.layer_norm.default: _layer_norm,
    aten.group_norm.default: _group_norm,
    **dict.fromkeys((aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec), _resize),
    **dict.fromkeys((aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec), _resize),
}
