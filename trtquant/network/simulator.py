"""Runs a network layer by layer, and checks each result against TensorRT's own inference."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from trtquant.errors import SimulationError, about, summary
from trtquant.network import arithmetic, movement, quantization
from trtquant.network.layers import Layer, Network, Value
from trtquant.network.loops import Loop
from trtquant.network.values import Data, Narrow, only, require, type_of

# A kernel takes the layer's inputs by position, and every one of its attributes by name.
_KERNELS: dict[str, Callable[..., Data | tuple[Data, ...]]] = {
    "ACTIVATION": arithmetic.activation,
    "ATTENTION_OUTPUT": arithmetic.attention,
    "CAST": movement.cast,
    "CONCATENATION": movement.concatenation,
    "CONSTANT": movement.constant,
    "CONVOLUTION": arithmetic.convolution,
    "DEQUANTIZE": quantization.dequantize,
    "DYNAMIC_QUANTIZE": quantization.dynamic_quantize,
    "ELEMENTWISE": arithmetic.elementwise,
    "FILL": movement.fill,
    "GATHER": movement.gather,
    "IDENTITY": movement.identity,
    "MATRIX_MULTIPLY": arithmetic.matrix_multiply,
    "NORMALIZATION": arithmetic.normalization,
    "QUANTIZE": quantization.quantize,
    "REDUCE": arithmetic.reduce,
    "SELECT": movement.select,
    "SHAPE": movement.shape,
    "SHUFFLE": movement.shuffle,
    "SLICE": movement.slice_,
    "SOFTMAX": arithmetic.softmax,
    "SQUEEZE": movement.squeeze,
    "UNARY": arithmetic.unary,
    "UNSQUEEZE": movement.unsqueeze,
}
_signature = functools.cache(inspect.signature)

Values = dict[Value | None, Data]


def simulate(network: Network, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    values: Values = {}
    for value in network.inputs:
        with about(f"input {value.name}"):
            _store(values, value, inputs[value.name].detach().cpu())
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        _run(network.layers, values, keep=network.outputs)
    return {value.name: _tensor(values, value).clone() for value in network.outputs}


def _run(layers: Sequence[Layer], values: Values, keep: Collection[Value | None]) -> None:
    last_use = {value: layer for layer in layers for value in layer.inputs}
    for layer in layers:
        with about(f"{layer.kind} layer {layer.name}"):
            results = _loop(layer, values) if layer.kind == "LOOP" else _call(layer, values)
            for output, data in zip(layer.outputs, results, strict=True):
                _store(values, output, data)
        for value in layer.inputs:
            if last_use[value] is layer and value not in keep:
                values.pop(value, None)


def _call(layer: Layer, values: Values) -> tuple[Data, ...]:
    kernel = _KERNELS.get(layer.kind)
    if kernel is None:
        raise SimulationError("the simulator does not know this kind of layer. The engine can still be built.")
    inputs = [None if value is None else values[value] for value in layer.inputs]
    readable = inputs[1:] if layer.kind == "DEQUANTIZE" else inputs
    require(not any(isinstance(x, Narrow) for x in readable), "only a dequantize layer may read narrow codes")
    try:
        _signature(kernel).bind(*inputs, **layer.attributes)
    except TypeError as error:
        raise SimulationError(f"the simulator does not know its inputs or attributes ({error}).") from error
    try:
        result = kernel(*inputs, **layer.attributes)
    except (RuntimeError, IndexError) as error:  # PyTorch's way to say that shapes do not fit.
        raise SimulationError(summary(error)) from error
    return result if isinstance(result, tuple) else (result,)


def _loop(layer: Layer, outer: Values) -> tuple[Data, ...]:
    loop: Loop = layer.attributes["loop"]
    only("trip limits", [limit.attributes["kind"] for limit in loop.limits], ["COUNT"])
    trips = int(_tensor(outer, loop.limits[0].inputs[0]))
    require(trips > 0, "the simulator does not know a loop of no trips")
    values: Values = {value: outer[value] for value in layer.inputs}
    carried = [values[recurrence.inputs[0]] for recurrence in loop.recurrences]
    history: list[list[Tensor]] = [[] for _ in loop.results]
    keep = {*layer.inputs, *(value for end in (*loop.recurrences, *loop.results) for value in end.inputs)}
    for trip in range(trips):
        for iterator in loop.iterators:
            index = -1 - trip if iterator.attributes["reverse"] else trip
            whole = _tensor(values, iterator.inputs[0])
            _store(values, iterator.outputs[0], whole.select(iterator.attributes["axis"], index))
        for recurrence, data in zip(loop.recurrences, carried, strict=True):
            _store(values, recurrence.outputs[0], data)
        _run(loop.body, values, keep)
        carried = [values[recurrence.inputs[1]] for recurrence in loop.recurrences]
        for result, seen in zip(loop.results, history, strict=True):
            seen.append(_tensor(values, result.inputs[0]))
    for result in loop.results:
        only("output kind", result.attributes["kind"], "CONCATENATE")
        only("output length", int(_tensor(values, result.inputs[1])), trips)
    return tuple(torch.stack(seen, end.attributes["axis"]) for end, seen in zip(loop.results, history, strict=True))


def _store(values: Values, value: Value, data: Data) -> None:
    sizes = zip(value.shape, data.shape, strict=False)
    fits = len(value.shape) == len(data.shape) and all(expected in (-1, size) for expected, size in sizes)
    if not fits or type_of(data) != value.dtype:
        raise SimulationError(
            f"TensorRT infers {value.dtype} {list(value.shape)}, "
            f"but the simulator has {type_of(data)} {list(data.shape)}."
        )
    values[value] = data


def _tensor(values: Values, value: Value | None) -> Tensor:
    data = values[value]
    if isinstance(data, Narrow):
        raise SimulationError(f"only a dequantize layer may read {data.dtype} codes.")
    return data
