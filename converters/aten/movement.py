"""The layers that make or move values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtquant.backend.torch_trt import trt
from trtquant.converters.graph import aten
from trtquant.converters.net import ITensor, Net

_PADDINGS = {"constant": "FILL", "reflect": "REFLECT", "replicate": "CLAMP"}


def _reshape(net: Net, node: Node, x: Any, sizes: Sequence[Any]) -> ITensor:
    x = net.tensor(x)
    if all(isinstance(size, int) for size in sizes):
        return net.add("shuffle", x, zero_is_placeholder=False, reshape_dims=tuple(sizes))
    shape = net.shape(sizes)
    result = net.add("shuffle", x, zero_is_placeholder=False)
    net.last.set_input(1, shape)
    return result


def _slice(net: Net, x: Any, spans: dict[int, tuple[Any, Any, int]], **options: Any) -> ITensor:
    """``spans`` has the start, size and stride along each axis that changes."""
    x, (starts, sizes, strides) = net.tensor(x), zip(*spans.values(), strict=True)
    given = {
        place: net.shape(values)
        for place, values in ((1, starts), (2, sizes))
        if not all(isinstance(n, int) for n in values)
    }
    known = ([n if isinstance(n, int) else 0 for n in values] for values in (starts, sizes))
    result = net.add("slice", x, *known, strides, axes=tuple(spans), **options)
    for place, shape in given.items():
        net.last.set_input(place, shape)
    return result


def _strided(net: Net, node: Node, x: Any, axis: int, start: Any, end: Any, step: int) -> ITensor:
    count = node.meta["val"].shape[axis]
    if not isinstance(count, int):
        count = net.binary("FLOOR_DIV", net.binary("SUB", net.size(end), net.size(start)), net.size(step))
    return _slice(net, x, {axis: (start, count, step)})


def _expand(net: Net, node: Node, x: Any, sizes: Sequence[Any]) -> ITensor:
    spans = {axis: (0, size, 0) for axis, size in enumerate(sizes) if not isinstance(size, int) or size >= 0}
    return _slice(net, x, spans)


def _pad(net: Net, node: Node, x: Any, amounts: Sequence[Any], mode: str, value: Any) -> ITensor:
    x, out, spans = net.tensor(x), node.meta["val"], {}
    for axis, before, after in zip(reversed(range(out.ndim)), amounts[::2], amounts[1::2], strict=False):
        size = out.shape[axis]
        if not isinstance(size, int):
            size = net.plus(net.plus(net.size(net.axis_size(x, axis)), net.size(before)), net.size(after))
        if any(not isinstance(n, int) or n for n in (before, after)):
            spans[axis] = (
                -before if isinstance(before, int) else net.multiply(net.size(before), net.size(-1)),
                size,
                1,
            )
    filling = net.tensor(torch.tensor(value, dtype=torch.float64).to(out.dtype)) if value else None
    result = (
        _slice(net, x, dict(sorted(spans.items())), mode=getattr(trt.SampleMode, _PADDINGS[mode]))
        if spans
        else net.add("identity", x)
    )
    if filling is not None:
        net.last.set_input(4, filling)
    return result


def _arange(net: Net, node: Node, count: Any) -> ITensor:
    first, step = net.tensor(torch.tensor(0)), net.size(1)
    shape = net.size(count)
    result = net.add("fill", (1,), trt.FillOperation.LINSPACE, trt.int64)
    for place, operand in enumerate((shape, first, step)):
        net.last.set_input(place, operand)
    return result


def _take(net: Net, node: Node, x: Any, indices: Sequence[Any]) -> ITensor:
    return net.add("gather", net.tensor(x), net.tensor(indices[-1]), len(indices) - 1)


def _gather(net: Net, node: Node, x: Any, axis: int, index: Any) -> ITensor:
    return net.add("gather_v2", net.tensor(x), net.tensor(index), trt.GatherMode.ELEMENT, axis=axis)


def _scatter(net: Net, node: Node, x: Any, axis: int, index: Any, values: Any) -> ITensor:
    return net.add("scatter", *map(net.tensor, (x, index, values)), trt.ScatterMode.ELEMENT, axis=axis)


def _put_rows(net: Net, node: Node, x: Any, indices: Sequence[Any], rows: Any) -> ITensor:
    index = net.add("shuffle", net.tensor(indices[0]), reshape_dims=(0, 1))
    return net.add("scatter", net.tensor(x), index, net.tensor(rows), trt.ScatterMode.ND)


CONVERTERS: dict[object, Callable[..., Any]] = {
    aten.sym_size.int: lambda net, node, x, axis: net.size(net.axis_size(x, axis)),
    aten.scalar_tensor.default: lambda net, node, size: net.add("shuffle", net.size(size), reshape_dims=()),
    aten.arange.default: _arange,
    aten.reshape.default: _reshape,
    aten.narrow_copy.default: lambda net, node, x, axis, start, count: _slice(
        net, x, {axis: (start, count, 1)}
    ),
    aten.slice.Tensor: _strided,
    aten.expand.default: _expand,
    aten.pad.default: _pad,
    aten.constant_pad_nd.default: lambda net, node, x, amounts, value: _pad(
        net, node, x, amounts, "constant", value
    ),
    aten.index.Tensor: _take,
    aten.gather.default: _gather,
    aten.scatter.src: _scatter,
    aten.index_put.default: _put_rows,
}
