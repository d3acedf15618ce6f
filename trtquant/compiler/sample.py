"""Makes the sample that ``Engine.verify`` runs: a small call in each profile, its result, and its limits.

docs/deployment.md describes the method.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trtquant.compiler import sample_inputs
from trtquant.core.errors import SimulationError, summary
from trtquant.manifest.sample import Expected, Pattern, SampleCall
from trtquant.manifest.signature import Binding, Signature
from trtquant.network.layers import Layer, Network
from trtquant.network.noise import PRODUCTS, simulate_with_noise
from trtquant.network.simulator import Values

_VALUES, _LEAST_VALUES = 1 << 16, 1 << 10
"""How many values are stored for all outputs together, and at least for each."""
_FEW_VALUES, _DRAWS, _MORE_DRAWS = 256, 2, 6
_MARGIN = 1.5
_FLOOR, _QUANTIZED_FLOOR, _INTEGER_FLOOR = 0.01, 0.05, 0.125
"""Added to a limit. The last two allow for a value that takes the next code or rank, though no draw did."""
_USEFUL = {True: 1.2, False: 0.5}
"""For floats and for integers, the largest limit that an unrelated result would still fail."""
_BASE_FLOPS, _FLOPS_PER_BYTE = 5e11, 2000
_EFFORT, _WHOLE_RUN = 9, 3
"""When to give up. A simulation counts 3 if it runs to its end, and 1 if it fails, which is mostly early."""


class NoSample(Exception):
    """Says why an engine gets no sample."""


class _TooLarge(NoSample):
    def __init__(self, what: str) -> None:
        super().__init__(f"simulating even a small call would take too much {what}")


def make(network: Network, signature: Signature, weight_bytes: int, memory: int) -> list[SampleCall]:
    """``memory`` is how many bytes the simulation may take."""
    flops = _BASE_FLOPS + _FLOPS_PER_BYTE * weight_bytes
    profiles = signature.profiles.values() or [signature.inputs]
    return [_call_in(profile, network, signature, flops, memory) for profile in profiles]


def _call_in(
    profile: Sequence[Binding], network: Network, signature: Signature, flops: float, memory: int
) -> SampleCall:
    """Tries tamer values if the network fails on them, and other shapes if that does not help."""
    results = [b for b in signature.outputs if b.name not in signature.caches]
    # The error of a few values varies more, so it takes more draws to find its range.
    draws = _MORE_DRAWS if any(math.prod(b.opt_shape) < _FEW_VALUES for b in results) else _DRAWS
    reason, most, effort = "no sizes were found that it accepts", math.inf, 0
    for shapes in sample_inputs.small_shapes(signature, profile):
        count = sum(map(math.prod, shapes.values()))
        for style in sample_inputs.STYLES:
            if count >= most or effort >= _EFFORT:
                break
            patterns = sample_inputs.patterns(signature, shapes, style)
            try:
                if 4 * count * (2 + draws) > memory:
                    raise _TooLarge("memory")
                return _simulated(network, signature, patterns, draws, _Budget(network, flops, memory, draws))
            except _TooLarge as error:
                reason, most = str(error), count
            except SimulationError as error:
                reason = f"the simulator cannot run it on made-up inputs ({summary(error, 1)})"
                effort += _EFFORT if "does not know" in reason else 1
            except NoSample as error:
                reason, effort = str(error), effort + _WHOLE_RUN
    raise NoSample(reason)


def _simulated(
    network: Network, signature: Signature, patterns: dict[str, Pattern], draws: int, budget: "_Budget"
) -> SampleCall:
    inputs = {name: pattern.filled() for name, pattern in patterns.items()}
    exact, *noisy = simulate_with_noise(network, inputs, draws, budget.spend)
    if any(y.isnan().any() for y in exact.values()):
        raise NoSample("its result on made-up inputs is NaN")
    quantizes = any(layer.kind in ("QUANTIZE", "DYNAMIC_QUANTIZE") for layer in network.layers)
    count, outputs = max(_LEAST_VALUES, _VALUES // len(exact)), {}
    for name, y in exact.items():
        # Only the part of a KV cache that this call wrote says anything.
        written = (
            (y != inputs[signature.caches[name]]).flatten().nonzero()[:, 0]
            if name in signature.caches
            else None
        )
        places = _spread(y.numel(), count) if written is None else written[_spread(len(written), count)]
        if len(places):
            expected = Expected(tuple(y.shape), places, y.flatten()[places])
            outputs[name] = dataclasses.replace(expected, limit=_limit(expected, name, noisy, quantizes))
    if not any(y.values.any() and y.limit < _USEFUL[y.values.is_floating_point()] for y in outputs.values()):
        raise NoSample("on made-up inputs, its result cannot be told from zeros or from rounding noise")
    return SampleCall(patterns, {name: y for name, y in outputs.items() if math.isfinite(y.limit)})


def _spread(total: int, count: int) -> Tensor:
    """A random index from each of ``count`` equal parts, which favours no row or column."""
    if total <= count:
        return torch.arange(total)
    within = torch.randint(total // count, (count,), generator=torch.Generator().manual_seed(0))
    return torch.arange(count) * total // count + within


def _limit(expected: Expected, name: str, draws: Sequence[Mapping[str, Tensor]], quantizes: bool) -> float:
    errors = [expected.error(y) if (y := draw[name]).shape == expected.shape else math.inf for draw in draws]
    floor = (
        (_QUANTIZED_FLOOR if quantizes else _FLOOR) if expected.values.is_floating_point() else _INTEGER_FLOOR
    )
    return floor + (_MARGIN + 2 / math.sqrt(len(expected.values))) * max(errors)


class _Budget:
    """Stops a simulation as soon as its first layers show that the whole would cost too much."""

    def __init__(self, network: Network, flops: float, memory: int, draws: int) -> None:
        self._share = flops / max(1, sum(layer.kind in PRODUCTS for layer in network.layers))
        self._left, self._memory, self._runs = flops / 5, memory, 1 + draws

    def spend(self, layer: Layer, values: Values) -> None:
        shapes = [values[value].shape for value in layer.inputs if value is not None]
        flops, made = _cost(layer, shapes)
        made = max(made, *(math.prod(value.shape) for value in layer.outputs if -1 not in value.shape), 0)
        # A layer holds its result and a few temporaries in float32.
        if 12 * max([made, *map(math.prod, shapes)]) > self._memory:
            raise _TooLarge("memory")
        self._left += (self._share if layer.kind in PRODUCTS else 0) - flops * self._runs / (1 + _DRAWS)
        if self._left < 0:
            raise _TooLarge("time")


def _cost(layer: Layer, shapes: Sequence[torch.Size]) -> tuple[int, int]:
    """The floating-point operations of a layer, and the elements of the largest tensor that it makes."""
    if layer.kind == "ATTENTION_OUTPUT":
        scores = math.prod(shapes[0][:-1]) * shapes[1][-2]
        return 4 * scores * shapes[0][-1], scores
    if layer.kind == "MATRIX_MULTIPLY" and min(map(len, shapes)) > 1:
        inner = max(1, shapes[0][-2 if layer.attributes["op0"] == "TRANSPOSE" else -1])
        rows, columns = (math.prod(shape[-2:]) // inner for shape in shapes)
        made = math.prod(torch.broadcast_shapes(*(shape[:-2] for shape in shapes))) * rows * columns
        return 2 * made * inner, made
    if layer.kind in ("CONVOLUTION", "DECONVOLUTION"):
        weights = (
            math.prod(shapes[1]) if len(shapes) > 1 and layer.inputs[1] else layer.attributes["kernel"].count
        )
        return 2 * weights * math.prod(shapes[0]) // max(1, shapes[0][1]), 0
    return 0, 0
