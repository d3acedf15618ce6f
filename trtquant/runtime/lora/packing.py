"""Packs adapters into the engine's LoRA inputs. Stacked adapters are concatenated along the rank axis."""

import math
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from trtquant.core.errors import InputError, about
from trtquant.core.wording import some, spelled
from trtquant.manifest.lora_inputs import LoraInputs, Route
from trtquant.manifest.signature import Signature
from trtquant.runtime.lora.reading import Adapter, Pair, read

_PREFIXES = (
    *("", "base_model.model.", "transformer.", "unet.", "diffusion_model.", "model.diffusion_model."),
    *("transformer.base_model.model.", "unet.base_model.model."),
    *("lora_unet_", "lora_transformer_", "lycoris_"),
)
"""What the training tools put before a layer's name in an adapter's keys."""


def packed(
    signature: Signature,
    given: Adapter | Sequence[Adapter] | None,
    strength: float | Sequence[float],
    alpha: float | Sequence[float | None] | None,
) -> dict[str, Tensor]:
    """The tensor for each LoRA input, by name. Unused ranks are zero, and the scale is folded into ``up``."""
    lora = signature.lora
    assert lora is not None
    adapters = [] if given is None else _as_list(given, 1)
    strengths, alphas = _as_list(strength, len(adapters)), _as_list(alpha, len(adapters))
    if len(strengths) != len(adapters) or not all(map(_is_number, strengths)):
        raise InputError(f"strength is {strength!r:.60}. Give a number, or one for each adapter.")
    if len(alphas) != len(adapters) or not all(x is None or _is_number(x) for x in alphas):
        raise InputError(f"alpha is {alpha!r:.60}. Give a number, or a number or None for each adapter.")
    names = lora.names
    bindings = (binding for binding in signature.inputs if binding.name in names)
    matrices = {b.name: torch.zeros(b.max_shape, dtype=getattr(torch, b.dtype)) for b in bindings}
    shapes = {name: [len(matrices[s.up]), *matrices[s.down].shape[1:]] for name, s in lora.layers.items()}
    used = Counter[str]()
    for adapter, factor, given_alpha in zip(adapters, strengths, alphas, strict=True):
        pairs = read(adapter, given_alpha, lora.layers)
        with nullcontext() if isinstance(adapter, Mapping) else about(adapter):
            for layer, pair in _by_layer(lora, shapes, pairs):
                inputs, ranks = lora.layers[layer], slice(used[layer], used[layer] + len(pair.down))
                used[layer] = ranks.stop
                with about(layer or "the top level"):
                    _check_rank(ranks.start, ranks.stop, lora.rank)
                    _copy_into(matrices[inputs.down][ranks], pair.down.float())
                    _copy_into(matrices[inputs.up][:, ranks], pair.up.float() * (pair.scale * float(factor)))
    return matrices


def _as_list(value: object, repeats: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * repeats


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _by_layer(
    lora: LoraInputs, shapes: Mapping[str, list[int]], pairs: Mapping[str, Pair]
) -> Iterator[tuple[str, Pair]]:
    """Yields each pair of matrices with the name of the engine's layer that it is for.

    An adapter may be for a combined layer, such as qkv, that the model has as separate layers. These share
    the down matrix, and each takes its own rows of the up matrix.
    """
    routes = lora.routes | {name: Route([name]) for name in lora.layers}
    # kohya's scripts write underscores for the dots in a layer's name.
    routes = {name.replace(".", "_"): route for name, route in routes.items()} | routes
    found = {name: route for name in pairs if (route := _route_of(name, routes))}
    if unmatched := [name for name in pairs if name not in found]:
        raise InputError(
            f"{some(unmatched, 3)}: the engine has no such layer that takes an adapter. Check that the "
            f"adapter is for this model, and that {spelled('lora_layers')} did not leave the layer out."
        )
    for name, route in found.items():
        pair, parts = pairs[name], [shapes[part] for part in route.parts]
        heights, given = [shape[0] for shape in parts], [len(pair.up), *pair.down.shape[1:]]
        if _squeezed(given) != _squeezed(wanted := [sum(heights), *parts[0][1:]]):
            raise InputError(
                f"{name}: the adapter is for a weight of {given}, but the model's is {wanted}. "
                "Check that the adapter is for this model."
            )
        up = pair.up
        if route.order:
            up = up.unflatten(0, (len(route.order), -1))[route.order].flatten(0, 1)
        for part, rows in zip(route.parts, up.split(heights), strict=True):
            yield part, Pair(pair.down, rows, pair.scale)


def _route_of(name: str, routes: Mapping[str, Route]) -> Route | None:
    rests = (f"{name}.".removeprefix(prefix)[:-1] for prefix in _PREFIXES)
    return next((routes[rest] for rest in rests if rest in routes), None)


def _squeezed(shape: list[int]) -> list[int]:
    """Drops a 1x1 kernel, because such a convolution is a linear layer in other versions of a model."""
    return shape[:2] if math.prod(shape[2:]) == 1 else shape


def _check_rank(start: int, stop: int, limit: int) -> None:
    if stop > limit:
        what = f"the adapters' ranks add up to {stop}" if start else f"the adapter has rank {stop}"
        raise InputError(
            f"{what}, but the engine was built for {limit}. Build again with a larger {spelled('lora_rank')}."
        )


def _copy_into(destination: Tensor, values: Tensor) -> None:
    if not destination.copy_(values.reshape(destination.shape)).isfinite().all():
        raise InputError(
            f"its values, times alpha and the strength, are NaN or too large for {destination.dtype}. "
            "Use an undamaged adapter, or a lower strength."
        )
