"""Writes the layers that create, move or cast values as ONNX nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtquant.network.layers import Dims, Value
from trtquant.network.onnx.graph import Graph, expressible

Size = int | str
"""A static size, or the name of an int64 tensor with one element."""
Entry = int | tuple[Value, int] | None
"""What is known about one entry of a shape tensor: its value, or that it is the size of a tensor's axis."""

Windows = dict[int, tuple[Size, Size, Size]]
"""The start, size and stride of a slice, for each axis that it changes."""

_PAD_MODES = {"FILL": "constant", "CLAMP": "edge", "WRAP": "wrap", "REFLECT": "reflect"}


def _known(graph: Graph, value: Value) -> list[Entry]:
    layer, count = graph.producers.get(value), int(np.prod(value.shape))
    if layer is None or len(value.shape) > 1:
        return [None] * count
    if layer.kind == "CONSTANT" and value.dtype in ("INT32", "INT64"):
        return list(np.frombuffer(layer.attributes["weights"].data, value.dtype.lower()).tolist())
    inputs = [part for part in layer.inputs if part is not None]
    if layer.kind == "SHAPE":
        return [size if size >= 0 else (inputs[0], axis) for axis, size in enumerate(inputs[0].shape)]
    if layer.kind in ("CONCATENATION", "CAST", "IDENTITY"):
        return [entry for part in inputs for entry in _known(graph, part)]
    if any(part.shape != value.shape for part in inputs):
        return [None] * count
    if layer.kind == "SELECT":
        rows = zip(*(_known(graph, part) for part in inputs), strict=True)
        return [(then if test else other) if isinstance(test, int) else None for test, then, other in rows]
    if layer.attributes.get("op") == "LESS":
        pairs = zip(*(_known(graph, part) for part in inputs), strict=True)
        return [int(a < b) if isinstance(a, int) and isinstance(b, int) else None for a, b in pairs]
    return [None] * count


def _sizes(graph: Graph, dynamic: Value | None, static: Dims | None) -> list[Size]:
    if dynamic is None:
        return list(static or ())
    whole = graph.cast(dynamic, "INT64")
    entries = enumerate(_known(graph, dynamic))
    return [n if isinstance(n, int) else graph.add("Gather", whole, graph.numbers([i])) for i, n in entries]


def _vector(graph: Graph, sizes: Sequence[Size]) -> str:
    if all(isinstance(size, int) for size in sizes):
        return graph.numbers(sizes)
    return graph.add("Concat", *(graph.numbers([n]) if isinstance(n, int) else n for n in sizes), axis=0)


def _combined(graph: Graph, op: str, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return {"Add": a + b, "Sub": a - b, "Mul": a * b, "Max": max(a, b)}[op]
    if (op, a) == ("Add", 0) or (op, b) in (("Add", 0), ("Sub", 0), ("Mul", 1)):
        return b if (op, a) == ("Add", 0) else a
    return graph.add(op, *(graph.numbers([n]) if isinstance(n, int) else n for n in (a, b)))


def shuffle(
    graph: Graph,
    x: Value,
    new_shape: Value | None = None,
    *,
    first_transpose: Dims,
    reshape_dims: Dims | None,
    second_transpose: Dims,
    zero_is_placeholder: bool,
) -> str:
    def permuted(name: str, order: Dims) -> str:
        return name if list(order) == sorted(order) else graph.add("Transpose", name, perm=order)

    y, result = permuted(graph.name(x), first_transpose[: len(x.shape)]), graph.output_shape
    if new_shape is not None or reshape_dims is not None:
        shape = graph.numbers(reshape_dims) if new_shape is None else graph.cast(new_shape, "INT64")
        y = graph.add("Reshape", y, shape, allowzero=int(not zero_is_placeholder and 0 in result))
    return permuted(y, second_transpose[: len(result)])


def slice_(
    graph: Graph,
    x: Value,
    start_input: Value | None = None,
    size_input: Value | None = None,
    stride_input: Value | None = None,
    fill_value: Value | None = None,
    axes_input: Value | None = None,
    *,
    start: Dims | None,
    shape: Dims | None,
    stride: Dims | None,
    axes: Dims | None,
    mode: str,
) -> str:
    """TensorRT's slice layer can also pad, and it repeats values along an axis whose stride is 0."""
    dims = _sizes(graph, axes_input, axes or tuple(range(len(x.shape))))
    parts = (
        _sizes(graph, *pair) for pair in ((start_input, start), (size_input, shape), (stride_input, stride))
    )
    windows, result = {}, graph.output_shape
    entries = [None] * len(dims) if size_input is None else _known(graph, size_input)
    for axis, entry, first, size, step in zip(dims, entries, *parts, strict=True):
        expressible(isinstance(axis, int), "a slice along axes that are chosen at run time")
        size = size if result[int(axis)] < 0 else result[int(axis)]
        if (first, step) != (0, 1) or not (size == x.shape[int(axis)] or entry == (x, axis)):
            windows[int(axis)] = first, size, step
    if not windows:
        return graph.name(x)
    return (
        _cut(graph, x, windows) if mode == "STRICT_BOUNDS" else _padded(graph, x, windows, mode, fill_value)
    )


def _cut(graph: Graph, x: Value, windows: Windows) -> str:
    cuts: dict[int, tuple[Size, Size, Size]] = {}
    repeats: list[Size] = [1] * len(x.shape)
    # Only a broadcast has a stride of 0, and it keeps each dynamic axis whole.
    is_broadcast = any(step == 0 for *_, step in windows.values())
    for axis, (first, size, step) in windows.items():
        if is_broadcast and (first, step) == (0, 1) and x.shape[axis] < 0:
            continue
        # A stride that is computed at run time is assumed not to be negative.
        if step == 0 or isinstance(step, str):
            repeats[axis] = size
            if x.shape[axis] == 1:
                continue
            end = _combined(graph, "Add", _combined(graph, "Mul", _combined(graph, "Sub", size, 1), step), 1)
            cuts[axis] = first, _combined(graph, "Add", first, end), _combined(graph, "Max", step, 1)
            continue
        end = _combined(graph, "Add", first, _combined(graph, "Mul", size, step))
        if step < 0:  # ONNX would count a negative end from the other end of the axis.
            wraps = graph.add("Less", _vector(graph, [end]), graph.numbers([0]))
            end = graph.add("Where", wraps, graph.numbers([-(2**31)]), _vector(graph, [end]))
        cuts[axis] = first, end, step
    y = graph.name(x)
    if cuts:
        firsts, ends, steps = (_vector(graph, column) for column in zip(*cuts.values(), strict=True))
        y = graph.add("Slice", y, firsts, ends, graph.numbers(list(cuts)), steps)
    if set(repeats) == {1}:
        return y
    # If the tensor has a dynamic axis, each Expand gets a kernel of its own after parsing. Tile avoids that.
    is_fixed = all(isinstance(n, int) for n in (*repeats, *(step for *_, step in windows.values())))
    return graph.add("Tile" if is_fixed and -1 in x.shape else "Expand", y, _vector(graph, repeats))


def _padded(graph: Graph, x: Value, windows: Windows, mode: str, fill: Value | None) -> str:
    before: list[Size] = [0] * len(x.shape)
    after = before.copy()
    for axis, (first, size, step) in windows.items():
        expressible(step == 1, "a strided slice that reads outside its input")
        length = x.shape[axis] if x.shape[axis] >= 0 else graph.add("Shape", x, start=axis, end=axis + 1)
        before[axis] = _combined(graph, "Sub", 0, first)
        after[axis] = _combined(graph, "Sub", _combined(graph, "Add", first, size), length)
    value = [] if fill is None else [graph.add("Reshape", graph.cast(fill, x.dtype), graph.numbers([]))]
    pads = before + after
    if _PAD_MODES[mode] == "constant" or all(isinstance(pad, int) and pad >= 0 for pad in pads):
        return graph.add("Pad", x, _vector(graph, pads), *value, mode=_PAD_MODES[mode])
    # ONNX's Pad crops first, and would wrap or reflect only what is left. So this pads first and then crops.
    gains = [_combined(graph, "Max", pad, 0) for pad in pads]
    losses = [_combined(graph, "Sub", pad, gain) for pad, gain in zip(pads, gains, strict=True)]
    grown = graph.add("Pad", x, _vector(graph, gains), mode=_PAD_MODES[mode])
    return graph.add("Pad", grown, _vector(graph, losses))


def select(graph: Graph, condition: Value, then: Value, otherwise: Value) -> str:
    if then.dtype != "BOOL":
        return graph.add("Where", condition, then, otherwise)
    # ONNX Runtime has no Where for booleans.
    when_true = graph.add("And", condition, then)
    return graph.add("Or", when_true, graph.add("And", graph.add("Not", condition), otherwise))


def gather(
    graph: Graph, data: Value, index: Value, *, axis: int, mode: str, num_elementwise_dims: int
) -> str:
    if mode == "ND":
        return graph.add("GatherND", data, graph.cast(index, "INT64"), batch_dims=num_elementwise_dims)
    expressible(not num_elementwise_dims, "a gather with batch axes")
    return graph.add("Gather" if mode == "DEFAULT" else "GatherElements", data, index, axis=axis)


def scatter(graph: Graph, data: Value, index: Value, updates: Value, *, mode: str, axis: int) -> str:
    if mode == "ND":
        return graph.add("ScatterND", data, graph.cast(index, "INT64"), updates)
    return graph.add("ScatterElements", data, index, updates, axis=axis)


def fill(
    graph: Graph,
    shape_input: Value | None = None,
    start: Value | None = None,
    steps: Value | None = None,
    *,
    operation: str,
    shape: Dims | None,
    alpha: float,
    beta: float,
    to_type: str,
) -> str:
    expressible(operation == "LINSPACE" and len(graph.output_shape) == 1, "a fill other than a range")
    count = graph.add("Squeeze", _vector(graph, _sizes(graph, shape_input, shape)), graph.numbers([0]))
    index = graph.cast(graph.add("Range", graph.numbers(0), count, graph.numbers(1)), to_type)
    first, step = (
        graph.numbers(n, to_type) if x is None else graph.cast(x, to_type)
        for x, n in ((start, alpha), (steps, beta))
    )
    return graph.add("Add", graph.add("Mul", index, step), first)


WRITERS: dict[str, Any] = {
    "CAST": lambda graph, x, *, to_type: graph.cast(x, to_type),
    "CONCATENATION": lambda graph, *parts, axis: graph.add("Concat", *parts, axis=axis),
    "CONSTANT": lambda graph, *, shape, weights: graph.weights(weights, shape),
    "FILL": fill,
    "GATHER": gather,
    "IDENTITY": lambda graph, x: graph.name(x),
    "SCATTER": scatter,
    "SELECT": select,
    "SHAPE": lambda graph, x: graph.add("Shape", x),
    "SHUFFLE": shuffle,
    "SLICE": slice_,
    "SQUEEZE": lambda graph, x, axes: graph.add("Squeeze", x, _vector(graph, _sizes(graph, axes, None))),
    "UNSQUEEZE": lambda graph, x, axes: graph.add("Unsqueeze", x, _vector(graph, _sizes(graph, axes, None))),
}
