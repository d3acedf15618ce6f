"""What the diffusion families share: latent sizes, and the mapping from original key names to diffusers'."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from trtquant.core.errors import blaming_input, require
from trtquant.core.libraries import is_from
from trtquant.core.options import Options
from trtquant.core.sizes import SizeRange
from trtquant.core.wording import spelled
from trtquant.families.family import Axis, Family, SizeOptions
from trtquant.manifest.lora_inputs import Route
from trtquant.ops.modules import float_type

PIXELS = "_trtquant_pixels"
"""The model attribute in which ``load`` records the VAE's downsampling factor, if it has seen the VAE."""
ShapeOf = Callable[[str], tuple[int, ...]]
"""Gives the shape of a checkpoint's tensor by its original key, as it is when dequantized."""

_ROWS, _KEY_STRIDE = 12, 1 << 20


class Denoiser(Family):
    """A family whose model is the transformer or UNet of a diffusers pipeline."""

    class_name: str
    dtype = torch.bfloat16
    """The type that the model usually runs in, for a file that does not show one."""
    marker_keys: tuple[str, ...]
    """A checkpoint that has all these keys is of this family, and has the original key names."""

    def matches(self, model: Any) -> bool:
        return is_from(model, "diffusers", self.class_name)

    def notes(self, model: Any, options: Options) -> list[str]:
        is_fp32 = float_type(model) == torch.float32
        return [f"The model is in float32. For 16 bits, load it with {spelled('dtype')}."] if is_fp32 else []

    @abstractmethod
    def config_of(self, keys: Collection[str], shape: ShapeOf) -> dict[str, Any]:
        """Infers the diffusers configuration from a checkpoint that has the original key names."""

    @abstractmethod
    def original_keys(self, model: Any) -> Iterable[str]:
        """The original keys of the weights and norms that a LoRA can change. The model may lack some."""

    @abstractmethod
    def _converted(self, converters: Any, tensors: dict[str, Tensor], config: Any) -> Any:
        """Calls diffusers' function that converts a state dict from the original keys to its own."""

    def _rows(self, key: str) -> int:
        """The length of a key's dummy tensor. Any will do that diffusers can split into equal parts."""
        return _ROWS

    def routes(self, keys: Iterable[str], config: Any) -> dict[str, Route]:
        """Finds which diffusers keys each original key becomes, and how its rows are reordered.

        diffusers' conversion splits and reorders tensors, which it cannot do to a packed weight. So it is run
        on dummy tensors whose values identify their key and row, and the result shows where each row went.
        """
        converters = require("diffusers.loaders.single_file_utils", "A file in these key names", "diffusers")
        names = list(keys)
        numbered = {key: torch.arange(self._rows(key)) + i * _KEY_STRIDE for i, key in enumerate(names)}
        with blaming_input(f"diffusers cannot map the {self.name} keys", "Use a complete checkpoint."):
            converted = self._converted(converters, numbered, config)
        parts: dict[str, list[tuple[int, str]]] = {}
        for target, rows in converted.items():
            parts.setdefault(names[int(rows[0]) // _KEY_STRIDE], []).append((int(rows.min()), target))
        targets = {key: [target for _, target in sorted(found)] for key, found in parts.items()}
        return {
            key: Route(found, _runs(torch.cat([converted[target] for target in found]) % _KEY_STRIDE))
            for key, found in targets.items()
        }


def by_layer(routes: Mapping[str, Route]) -> dict[str, Route]:
    """Keeps the routes of weights, and names each by its layer."""
    return {
        key.removesuffix(".weight"): Route([part.removesuffix(".weight") for part in to.parts], to.order)
        for key, to in routes.items()
        if key.endswith(".weight")
    }


def _runs(rows: Tensor) -> list[int]:
    """Expresses a permutation of rows as the order of equal chunks, as few as possible. Empty if in order."""
    breaks = (rows.diff() != 1).nonzero().flatten() + 1
    length = math.gcd(len(rows), *breaks.tolist())
    return (rows[::length] // length).tolist() if len(breaks) else []


def latent_sides(
    model: Any, asked: SizeOptions, defaults: tuple[SizeRange, SizeRange], *, pixels: int, patch: int = 1
) -> tuple[Axis, Axis]:
    """The height and width, in patches. A size in pixels is rounded down, as the pipelines round it."""
    size = vars(model).get(PIXELS, pixels) * patch
    height, width = (
        asked.axis(name, default, least=size).mapped(lambda n: n // size)
        for name, default in zip(("height", "width"), defaults, strict=True)
    )
    return height, width


def count(keys: Iterable[str], prefix: str) -> int:
    """Counts the numbered blocks under a prefix."""
    return len({key.removeprefix(prefix).partition(".")[0] for key in keys if key.startswith(prefix)})
