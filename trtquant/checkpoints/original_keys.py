"""Loads a diffusion model from a single file that has the model's original key names, not diffusers' names.

ComfyUI and Forge use such files. They have no ``config.json``, so the configuration is inferred from shapes.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trtquant import families
from trtquant.checkpoints import diffusers
from trtquant.checkpoints.contents import Contents, naming_file_and_layer
from trtquant.checkpoints.key_names import KeyMapping
from trtquant.checkpoints.layer_tensors import keys_in, split_key
from trtquant.checkpoints.quantization_config import ConfigArgument
from trtquant.core.errors import InputError, about
from trtquant.core.tensor_files import Checkpoint, skimmed
from trtquant.families.diffusion import Denoiser, by_layer


@dataclass(frozen=True)
class OriginalFile:
    family: Denoiser
    checkpoint: Checkpoint
    prefix: str
    keys: frozenset[str]
    """The keys under the prefix, with the prefix removed."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, prefix: str | None) -> "OriginalFile | None":
        """Returns None unless the checkpoint has the original keys of a known family."""
        keys = {key for key in keys_in(checkpoint) if key.startswith(prefix or "")}
        if (found := families.of_original_keys(keys)) is None:
            return None
        family, prefix = found
        inside = frozenset(key.removeprefix(prefix) for key in keys if key.startswith(prefix))
        return cls(family, checkpoint, prefix, inside)

    def empty_model(self, config: ConfigArgument, dtype: torch.dtype | None) -> nn.Module:
        contents = Contents.of(skimmed(self.checkpoint), config, self.prefix)
        own = {k: t for k, t in self.checkpoint.tensors.items() if k.startswith(self.prefix)}
        with about(self.checkpoint.path):
            found = self.family.config_of(self.keys, functools.cache(lambda key: self._shape(contents, key)))
            checkpoint = dataclasses.replace(self.checkpoint, tensors=own)
            return diffusers.of_config(self.family.class_name, found, checkpoint, dtype or self._type(own))

    def names(self, model: Any) -> KeyMapping:
        with about(self.checkpoint.path):
            routes = self.family.routes(sorted(self.keys), model.config)
        renamed = {key: route.parts[0] for key, route in routes.items() if len(route.parts) == 1}
        split = {name: route.parts for name, route in by_layer(routes).items() if len(route.parts) > 1}
        orders = {route.parts[0]: route.order for route in routes.values() if route.order}
        return KeyMapping(lambda key: renamed.get(key, key), split, orders)

    def _type(self, tensors: Mapping[str, Tensor]) -> torch.dtype:
        """The commonest 16-bit type. Such files may keep some layers in float32, or hold only FP8."""
        types = Counter(x.dtype for key, x in tensors.items() if key.endswith((".weight", ".bias")))
        if found := [dtype for dtype, _ in types.most_common() if dtype in (torch.float16, torch.bfloat16)]:
            return found[0]
        return torch.float32 if torch.float32 in types else self.family.dtype

    def _shape(self, contents: Contents, key: str) -> tuple[int, ...]:
        """The shape of a tensor, or for a packed weight the shape that it has when dequantized."""
        if key not in self.keys:
            raise InputError(f"the key {self.prefix}{key} is missing. Use a complete checkpoint.")
        name, suffix = split_key(self.prefix + key)
        if suffix == "weight" and name in contents.readers:
            saved = contents.saved_layers[name]
            with naming_file_and_layer(saved):
                layer = contents.read(dataclasses.replace(saved, tensors=dict(saved.tensors))).layer
            if layer is not None:
                return layer.weight.shape
        return tuple(self.checkpoint.tensors[self.prefix + key].shape)
