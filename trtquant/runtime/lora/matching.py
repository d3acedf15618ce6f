"""Finds the layer or parameter of a model that each part of an adapter is for, under any of its names."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from trtquant.core.errors import InputError
from trtquant.core.wording import some, spelled
from trtquant.manifest.lora_inputs import Route
from trtquant.runtime.lora.reading import Difference, Pair

Shape = Sequence[int]
_PREFIXES = (
    *("", "base_model.model.", "transformer.", "unet.", "diffusion_model.", "model.diffusion_model."),
    *("transformer.base_model.model.", "unet.base_model.model."),
    *("lora_unet_", "lora_transformer_", "lycoris_"),
)
"""What the training tools put before a layer's name in an adapter's keys."""
_CHECK = "Check that the adapter is for this model"


def by_layer(
    pairs: Mapping[str, Pair], shapes: Mapping[str, Shape], routes: Mapping[str, Route]
) -> Iterator[tuple[str, Pair]]:
    """Yields each pair of matrices with the name of the model's layer that it is for.

    An adapter may be for a combined layer, such as qkv, that the model has as separate layers. These share
    the down matrix, and each takes its own rows of the up matrix.
    """
    routes = _spellings(_all_routes(routes, shapes))
    found = {name: route for name in pairs if (route := _route_of(name, routes))}
    if unmatched := [name for name in pairs if name not in found]:
        raise InputError(
            f"{some(unmatched, 3)}: the engine has no such layer that takes an adapter. {_CHECK}, and that "
            f"{spelled('lora_layers')} did not leave the layer out."
        )
    for name, route in found.items():
        pair, parts = pairs[name], [shapes[part] for part in route.parts]
        _check_shape(name, [len(pair.up), *pair.down.shape[1:]], parts)
        for part, rows in _split(pair.up, route, parts):
            yield part, Pair(pair.down, rows, pair.scale)


def by_parameter(
    differences: Iterable[Difference], shapes: Mapping[str, Shape | None], routes: Mapping[str, Route]
) -> Iterator[tuple[str, Tensor]]:
    """Yields each difference with the name of the model's parameter. A packed weight's shape is None."""
    routes = _all_routes(routes, shapes)
    tables: dict[tuple[str, ...], dict[str, Route]] = {}
    for difference in differences:
        if (ends := difference.ends) not in tables:
            stems = {
                f".{name}".removesuffix(end)[1:]: route
                for end in ends
                for name, route in routes.items()
                if f".{name}".endswith(end)
            }
            tables[ends] = _spellings(stems)
        if (route := _route_of(difference.owner, tables[ends])) is None:
            raise InputError(f"{difference.key}: the model has no such parameter. {_CHECK}.")
        if packed := [part for part in route.parts if shapes[part] is None]:
            raise InputError(
                f"{difference.key} is a change to all of {packed[0]}, which is quantized and would round it "
                "away. Pass a state dict without that key, or merge the adapter before quantizing."
            )
        parts = [shape for part in route.parts if (shape := shapes[part]) is not None]
        _check_shape(difference.key, difference.values.shape, parts)
        values = difference.values.reshape(_joined(parts))
        for (part, rows), shape in zip(_split(values, route, parts), parts, strict=True):
            yield part, rows.reshape(shape)


def _all_routes(routes: Mapping[str, Route], own: Mapping[str, object]) -> dict[str, Route]:
    usable = {name: route for name, route in routes.items() if all(part in own for part in route.parts)}
    return usable | {name: Route([name]) for name in own}


def _spellings(routes: dict[str, Route]) -> dict[str, Route]:
    """kohya's scripts write underscores for the dots in a layer's name."""
    return {name.replace(".", "_"): route for name, route in routes.items()} | routes


def _route_of(name: str, routes: Mapping[str, Route]) -> Route | None:
    rests = (f"{name}.".removeprefix(prefix)[:-1] for prefix in _PREFIXES)
    return next((routes[rest] for rest in rests if rest in routes), None)


def _split(rows: Tensor, route: Route, parts: Sequence[Shape]) -> Iterator[tuple[str, Tensor]]:
    if route.order:
        rows = rows.unflatten(0, (len(route.order), -1))[route.order].flatten(0, 1)
    return zip(route.parts, rows.split([math.prod(shape[:1]) for shape in parts]), strict=True)


def _joined(parts: Sequence[Shape]) -> list[int]:
    return [sum(math.prod(shape[:1]) for shape in parts), *parts[0][1:]]


def _check_shape(name: str, given: Shape, parts: Sequence[Shape]) -> None:
    if _squeezed(given) != _squeezed(wanted := _joined(parts)):
        raise InputError(
            f"{name}: the adapter is for a weight of {list(given)}, but the model's is {wanted}. {_CHECK}."
        )


def _squeezed(shape: Shape) -> list[int]:
    """Drops a 1x1 kernel, because such a convolution is a linear layer in other versions of a model."""
    return list(shape[:2] if math.prod(shape[2:]) == 1 else shape) or [1]
