"""Converters for the ops that create or move values: reshapes, slices, padding, gathers and scatters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtquant.backend.torch_trt import trt
from trtquant.converters.graph import aten
from trtquant.converters.net import ITensor, Net

_PADDINGS = {"constant": "FILL", "reflect": "REFLECT", "replicate": "CLAMP"}


def _reshape(net: Net, x: Any, sizes: Sequence[Any]) -> ITensor:
    x = net.tensor(x)
    if all(isinstance(size, int) for size in sizes):
        return net.add("shuffle", x, zero_is_placeholder=False, reshape_dims=tuple(sizes))
    return net.add("shuffle", x, zero_is_placeholder=False, inputs={1: net.shape(sizes)})


def _slice(
    net: Net, x: Any, windows: dict[int, tuple[Any, Any, int]], fill: ITensor | None = None, **options: Any
) -> ITensor:
    """``windows`` has the start, size and stride for each axis that changes. The first two may be dynamic."""
    x, (starts, sizes, strides) = net.tensor(x), zip(*windows.values(), strict=True)
    dynamic = {
        position: net.shape(values)
        for position, values in ((1, starts), (2, sizes))
        if not all(isinstance(n, int) for n in values)
    }
    static = ([n if isinstance(n, int) else 0 for n in values] for values in (starts, sizes))
    return net.add("slice", x, *static, strides, axes=tuple(windows), inputs=dynamic | {4: fill}, **options)


def _narrow(net: Net, x: Any, axis: int, start: Any, count: Any) -> ITensor:
    return _slice(net, x, {axis: (start, count, 1)})


def _strided(net: Net, x: Any, axis: int, start: Any, end: Any, step: int) -> ITensor:
    count = net.node.meta["val"].shape[axis]
    if not isinstance(count, int):
        count = net.binary("FLOOR_DIV", net.binary("SUB", net.size(end), net.size(start)), net.size(step))
    return _slice(net, x, {axis: (start, count, step)})


def _expand(net: Net, x: Any, sizes: Sequence[Any]) -> ITensor:
    windows = {
        axis: (0, size, 0) for axis, size in enumerate(sizes) if not isinstance(size, int) or size >= 0
    }
    return _slice(net, x, windows)


def _pad(net: Net, x: Any, amounts: Sequence[Any], mode: str, value: Any) -> ITensor:
    x, out, windows = net.tensor(x), net.node.meta["val"], {}
    for axis, before, after in zip(reversed(range(out.ndim)), amounts[::2], amounts[1::2], strict=False):
        size = out.shape[axis]
        if not isinstance(size, int):
            size = net.plus(net.plus(net.size(net.axis_size(x, axis)), net.size(before)), net.size(after))
        if any(not isinstance(n, int) or n for n in (before, after)):
            start = -before if isinstance(before, int) else net.multiply(net.size(before), net.size(-1))
            windows[axis] = start, size, 1
    if not windows:
        return net.add("identity", x)
    fill = net.tensor(torch.tensor(value, dtype=torch.float64).to(out.dtype)) if value else None
    return _slice(net, x, dict(sorted(windows.items())), fill, mode=getattr(trt.SampleMode, _PADDINGS[mode]))


def _arange(net: Net, count: Any) -> ITensor:
    first, step = net.tensor(torch.tensor(0)), net.size(1)
    inputs = {0: net.size(count), 1: first, 2: step}
    return net.add("fill", (1,), trt.FillOperation.LINSPACE, trt.int64, inputs=inputs)


def _take(net: Net, x: Any, indices: Sequence[Any]) -> ITensor:
    return net.add("gather", net.tensor(x), net.tensor(indices[-1]), len(indices) - 1)


def _gather(net: Net, x: Any, axis: int, index: Any) -> ITensor:
    return net.add("gather_v2", net.tensor(x), net.tensor(index), trt.GatherMode.ELEMENT, axis=axis)


def _scatter(net: Net, x: Any, axis: int, index: Any, values: Any) -> ITensor:
    return net.add("scatter", *map(net.tensor, (x, index, values)), trt.ScatterMode.ELEMENT, axis=axis)


def _put_rows(net: Net, x: Any, indices: Sequence[Any], rows: Any) -> ITensor:
    index = net.add("shuffle", net.tensor(indices[0]), reshape_dims=(0, 1))
    return net.add("scatter", net.tensor(x), index, net.tensor(rows), trt.ScatterMode.ND)


CONVERTERS: dict[object, Callable[..., Any]] = {
    aten.sym_size.int: lambda net, x, axis: net.size(net.axis_size(x, axis)),
    aten.scalar_tensor.default: lambda net, size: net.add("shuffle", net.size(size), reshape_dims=()),
    aten.arange.default: _arange,
    aten.reshape.default: _reshape,
    aten.narrow_copy.default: _narrow,
    aten.slice.Tensor: _strided,
    aten.expand.default: _expand,
    aten.pad.default: _pad,
    aten.constant_pad_nd.default: lambda net, x, amounts, value: _pad(net, x, amounts, "constant", value),
    aten.index.Tensor: _take,
    aten.gather.default: _gather,
    aten.scatter.src: _scatter,
    aten.index_put.default: _put_rows,
}
