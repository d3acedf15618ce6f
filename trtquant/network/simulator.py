"""Runs a network on the CPU layer by layer, and checks each result's shape and dtype against TensorRT's."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from trtquant.core.errors import SimulationError, about, summary
from trtquant.network import arithmetic, movement, quantization, spatial
from trtquant.network.layers import Layer, Network, Value, Weights, in_order
from trtquant.network.values import NARROW_TYPES, Data, Narrow, from_memory, from_weights, require, type_of

# Each function takes the layer's inputs by position, and every one of its attributes by name.
_KERNELS: dict[str, Callable[..., Data | tuple[Data, ...]]] = {
    "ACTIVATION": arithmetic.activation,
    "ATTENTION_OUTPUT": arithmetic.attention,
    "CAST": movement.cast,
    "CONCATENATION": movement.concatenation,
    "CONSTANT": movement.constant,
    "CONVOLUTION": spatial.convolution,
    "CUMULATIVE": arithmetic.cumulative,
    "DECONVOLUTION": functools.partial(spatial.convolution, transposed=True),
    "DEQUANTIZE": quantization.dequantize,
    "DYNAMIC_QUANTIZE": quantization.dynamic_quantize,
    "EINSUM": arithmetic.einsum,
    "ELEMENTWISE": arithmetic.elementwise,
    "FILL": movement.fill,
    "GATHER": movement.gather,
    "IDENTITY": movement.identity,
    "KV_CACHE_UPDATE": movement.kv_cache_update,
    "MATRIX_MULTIPLY": arithmetic.matrix_multiply,
    "NORMALIZATION": arithmetic.normalization,
    "PADDING": spatial.padding,
    "PARAMETRIC_RELU": arithmetic.parametric_relu,
    "POOLING": spatial.pooling,
    "QUANTIZE": quantization.quantize,
    "REDUCE": arithmetic.reduce,
    "RESIZE": spatial.resize,
    "SCALE": arithmetic.scale,
    "SCATTER": movement.scatter,
    "SELECT": movement.select,
    "SHAPE": movement.shape,
    "SHUFFLE": movement.shuffle,
    "SLICE": movement.slice_,
    "SOFTMAX": arithmetic.softmax,
    "SQUEEZE": movement.squeeze,
    "TOPK": arithmetic.top_k,
    "UNARY": arithmetic.unary,
    "UNSQUEEZE": movement.unsqueeze,
}
_signature = functools.cache(inspect.signature)

Values = dict[Value, Data]
KEPT_LIMIT = 1 << 30


def simulate(
    network: Network, inputs: Mapping[str, Tensor] | Sequence[Tensor], kept: Values | None = None
) -> dict[str, Tensor]:
    """The inputs are given by name, or in the network's order. Narrow codes are given as their bytes.

    ``kept`` caches dequantized weights from one call to the next, up to ``KEPT_LIMIT`` bytes.
    """
    values: Values = dict(kept or {})
    given = [inputs[value.name] for value in network.inputs] if isinstance(inputs, Mapping) else inputs
    packed: dict[Value | None, Tensor] = {}
    for value, x in zip(network.inputs, given, strict=True):
        with about(f"input {value.name}"):
            if value.dtype in NARROW_TYPES:
                packed[value] = from_memory(x.detach().cpu(), value, value.shape)
            else:
                _store(values, value, x.detach().cpu())
    layers = network.layers
    if kept:
        layers = in_order((layer for layer in layers if layer.outputs[0] not in kept), network.outputs)
    worth_keeping, room = set() if kept is None or kept else _constant_operands(network), KEPT_LIMIT
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for layer, finished in last_uses(layers, network.outputs):
            # Codes take four bytes each here, so those of an input are unpacked only when they are needed.
            for codes in (v for v in layer.inputs if v and v in packed and v not in values):
                weights = Weights(codes.dtype, math.prod(codes.shape), packed[codes].numpy().data)
                values[codes] = from_weights(weights, codes.shape)
            run_layer(layer, values)
            data = values[layer.outputs[0]]
            if kept is not None and layer.outputs[0] in worth_keeping and isinstance(data, Tensor):
                room -= data.nbytes
                kept.update({layer.outputs[0]: data} if room >= 0 else {})
            for value in finished:
                del values[value]
    in_place = {layer.outputs[0] for layer in layers if layer.kind == "KV_CACHE_UPDATE"}
    return {v.name: _result(values[v], is_input=v in in_place) for v in network.outputs}


def last_uses(layers: Sequence[Layer], outputs: Iterable[Value]) -> Iterator[tuple[Layer, list[Value]]]:
    """Yields each layer with the values that nothing needs after it."""
    last = {value: layer for layer in layers for value in layer.inputs} | dict.fromkeys(outputs)
    for layer in layers:
        yield layer, [value for value in set(layer.inputs) if value is not None and last[value] is layer]


def run_layer(layer: Layer, values: Values) -> None:
    with about(f"{layer.kind} layer {layer.name}"):
        for output, data in zip(layer.outputs, _call(layer, values), strict=True):
            _store(values, output, data)


def _constant_operands(network: Network) -> set[Value]:
    """The constant values that are used by a layer which depends on an input."""
    varying, operands = set(network.inputs), set[Value]()
    for layer in network.layers:
        if not varying.isdisjoint(layer.inputs):
            operands.update(value for value in layer.inputs if value is not None and value not in varying)
            varying.update(layer.outputs)
    return {layer.outputs[0] for layer in network.layers if len(layer.outputs) == 1} & operands


def _call(layer: Layer, values: Values) -> tuple[Data, ...]:
    kernel = _KERNELS.get(layer.kind)
    if kernel is None:
        raise SimulationError(
            "the simulator does not know this kind of layer. The engine can still be built."
        )
    inputs = [None if value is None else values[value] for value in layer.inputs]
    readable = inputs[2:] if layer.kind == "DEQUANTIZE" else inputs
    require(
        not any(isinstance(x, Narrow) for x in readable),
        "only a dequantize layer may read FP8, FP4, INT4 or E8M0 codes",
    )
    try:
        _signature(kernel).bind(*inputs, **layer.attributes)
    except TypeError as error:
        raise SimulationError(f"the simulator does not know its inputs or attributes ({error}).") from error
    try:
        result = kernel(*inputs, **layer.attributes)
    except (RuntimeError, IndexError) as error:  # PyTorch raises these when shapes do not match.
        raise SimulationError(summary(error)) from error
    return result if isinstance(result, tuple) else (result,)


def _store(values: Values, value: Value, data: Data) -> None:
    if not value.fits(data.shape) or type_of(data) != value.dtype:
        raise SimulationError(
            f"TensorRT infers {value.dtype} {list(value.shape)}, "
            f"but the simulator has {type_of(data)} {list(data.shape)}."
        )
    values[value] = data


def _result(data: Data, *, is_input: bool) -> Tensor:
    """Returns a new tensor, as an engine does, except for a KV cache that was updated in place."""
    if isinstance(data, Narrow):
        raise SimulationError(f"the simulator cannot return {data.dtype} codes.")
    return data if is_input else data.clone(memory_format=torch.contiguous_format)
