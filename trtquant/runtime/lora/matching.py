"""Finds the parameters of a model that a part of an adapter is for, under any of their names."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from trtquant.manifest.lora_inputs import Route

Shape = Sequence[int]
_PREFIX = re.compile(
    r"(base_model\.model|transformer|unet|diffusion_model|model|pipe|dit|module|net)\."
    r"|(lora_unet|lora_transformer|lycoris|lora|text_model)[._]+"
)
"""What the training tools put before a layer's name. There may be several."""
_WRAPPER = re.compile(
    r"\.(base_layer|_orig_mod|_(checkpoint|fsdp)_wrapped_module|modules_to_save(\.default)?)(?=\.|$)"
)
_RENAMES = (
    # XLabs numbers FLUX's two streams. Older versions of diffusers kept adapters in the processor too.
    (r"\.processor\.(qkv|proj)_lora_1$", r".img_attn.\1"),
    (r"\.processor\.(qkv|proj)_lora_2$", r".txt_attn.\1"),
    (r"(single_blocks\.\d+)\.processor\.proj$", r"\1.linear2"),
    (r"\.processor\.to_out$", ".to_out.0"),
    (r"\.processor\.", "."),
)


_H3_HEAD = 128
_PRUNED_H3 = "time_embedder.table", ("adaln_proj.linear.weight", "norm_out.linear.weight")


class Names:
    """Every name under which an adapter may know a model's parameters."""

    def __init__(
        self, own: Collection[str], layer_routes: Mapping[str, Route], other_routes: Mapping[str, Route]
    ) -> None:
        routes = {
            f"{layer}{end}": Route([f"{part}{end}" for part in route.parts], route.order)
            for layer, route in (*layer_routes.items(), *_xlabs_routes(layer_routes))
            for end in (".weight", ".bias")
        } | dict(other_routes)
        self.has_original_names = bool(routes)
        self._own = {name: Route([name]) for name in own}
        self._exact = {n: to for n, to in routes.items() if all(p in self._own for p in to.parts)} | self._own
        self._flat = {_flattened(name): route for name, route in self._exact.items()}

    def is_layer(self, name: str) -> bool:
        """Whether this is a layer's own name, exactly."""
        return joined(name, ".weight") in self._own

    def is_own(self, name: str, ends: Sequence[str]) -> bool:
        """Whether the name is the model's own in any spelling, and not an original one."""
        route = self.find(name, ends)
        names = (_flattened(joined(rest, end)) for rest in _without_prefixes(name) for end in ends)
        return route is not None and _flattened(route.parts[0]) in names

    def is_pruned(self, route: Route) -> bool:
        """Whether the layer reads a few coordinates, where a full MiniMax H3's reads the time's embedding."""
        return _PRUNED_H3[0] in self._own and route.parts[0].endswith(_PRUNED_H3[1])

    def find(self, name: str, ends: Sequence[str]) -> Route | None:
        """The route of the parameter that is called ``name`` followed by one of ``ends``."""
        for full in (joined(rest, end) for rest in _without_prefixes(name) for end in ends):
            if route := self._exact.get(full) or self._flat.get(_flattened(full)):
                return route
        return None


def head_by_head(name: str, route: Route, height: int) -> Route:
    """DiffSynth trains MiniMax H3 on the authors' shards, whose fused rows go head by head."""
    heads, rest = divmod(height, 3 * _H3_HEAD)
    if not name.endswith(".attn.qkv_proj") or len(route.parts) != 3 or rest:
        return route
    return Route(route.parts, [3 * head + part for part in range(3) for head in range(heads)])


def joined(owner: str, end: str) -> str:
    return f"{owner}{end}".removeprefix(".")


def rows_of(route: Route, shapes: Sequence[Shape]) -> Sequence[Tensor]:
    """For each part of a route, its rows in the original tensor."""
    heights = [math.prod(shape[:1]) for shape in shapes]
    rows = torch.arange(sum(heights), device="cpu")
    if route.order:
        rows = rows.unflatten(0, (len(route.order), -1))[route.order].flatten()
    return torch.split(rows, heights)


def _without_prefixes(name: str) -> Iterator[str]:
    """A model's own name may look like a prefix, as GPT-2's ``transformer`` does, so it comes first."""
    yield name
    name = _WRAPPER.sub("", f".{name}")[1:]
    for old, new in _RENAMES if ".processor." in name else ():
        name = re.sub(old, new, name)
    yield name
    while prefix := _PREFIX.match(f"{name}."):
        yield (name := name[prefix.end() :])


def _flattened(name: str) -> str:
    """kohya's scripts write underscores for the dots in a name, and other tools do the reverse."""
    return name.replace(".", "_")


def _xlabs_routes(routes: Mapping[str, Route]) -> Iterator[tuple[str, Route]]:
    """In FLUX's single blocks, XLabs adapts only the first three parts of ``linear1``."""
    for name, route in routes.items():
        if name.endswith(".linear1") and route.parts[3:] and not route.order:
            yield f"{name.removesuffix('linear1')}qkv", Route(route.parts[:3])
