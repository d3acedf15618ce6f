"""Simulates a network together with noisy copies of it, to learn how far from the result a GPU may be.

A GPU adds in another order, and fuses layers without rounding between them. A *draw* imitates that by
changing each computed value by about one rounding step. The runs share the work of dequantizing the weights.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from trtquant.network.layers import Layer, Network
from trtquant.network.simulator import Values, last_uses, run_layer

PRODUCTS = ("MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION", "EINSUM", "ATTENTION_OUTPUT")
_ROUNDING = (
    *("ACTIVATION", "CAST", "CUMULATIVE", "ELEMENTWISE", "NORMALIZATION", "PARAMETRIC_RELU", "POOLING"),
    *("REDUCE", "RESIZE", "SCALE", "SOFTMAX", "UNARY"),
)
_TF32_STEP, _FP8_STEP = 2.0**-10, 2.0**-4
_SHARE = 0.6
"""Of a rounding step. Noise of under half a step would mostly be rounded away."""


def simulate_with_noise(
    network: Network, inputs: Mapping[str, Tensor], draws: int, before: Callable[[Layer, Values], object]
) -> list[dict[str, Tensor]]:
    """Returns the exact run's outputs, and then each draw's. ``before`` is called ahead of each layer."""
    runs: list[Values] = [{v: inputs[v.name].clone() for v in network.inputs} for _ in range(1 + draws)]
    varying, generator = set(network.inputs), torch.Generator().manual_seed(0)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for layer, finished in last_uses(network.layers, network.outputs):
            before(layer, runs[0])
            run_layer(layer, runs[0])
            is_varying = layer.kind != "SHAPE" and not varying.isdisjoint(layer.inputs)
            varying.update(layer.outputs if is_varying else ())
            for values in runs[1:]:
                if not is_varying:
                    values.update({output: runs[0][output] for output in layer.outputs})
                    continue
                run_layer(layer, values)
                if isinstance(y := values[layer.outputs[0]], Tensor) and y.is_floating_point():
                    values[layer.outputs[0]] = _perturbed(y, layer, generator)
            for values in runs:
                for value in finished:
                    del values[value]
    return [{v.name: y for v in network.outputs if isinstance(y := run[v], Tensor)} for run in runs]


def _perturbed(y: Tensor, layer: Layer, generator: torch.Generator) -> Tensor:
    """Whole numbers, as in masks and positions, were not rounded and get no noise."""
    if layer.kind not in (*PRODUCTS, *_ROUNDING) or torch.equal(y, y.round()):
        return y
    limits, wide = torch.finfo(y.dtype), y.float()
    step, sizes = limits.eps, wide.abs()
    if layer.kind in PRODUCTS:
        # A GPU multiplies float32 as TF32. A sum that is near zero has the error of a typical one.
        step = (
            _FP8_STEP if layer.kind == "ATTENTION_OUTPUT" and any(layer.inputs[4:]) else max(step, _TF32_STEP)
        )
        sizes += sizes.median(-1, keepdim=True).values / 2
    noise = torch.empty_like(wide).uniform_(-_SHARE * step, _SHARE * step, generator=generator)
    return torch.where(
        y.isfinite(), noise.mul_(sizes).add_(wide).clamp_(limits.min, limits.max).to(y.dtype), y
    )
