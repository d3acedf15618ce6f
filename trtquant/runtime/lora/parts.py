"""Divides an adapter that was trained for a whole pipeline among that pipeline's models."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

_IN_COMFYUI = {"clip_l": 1, "clip_g": 2, "t5xxl": 3}
_PREFIX = re.compile(
    r"(?P<name>text_encoder(_\d)?)\.|(lora_te(?P<kohya>\d?)_|te(?P<number>\d?)\.)"
    rf"|text_encoders\.(?P<comfyui>{'|'.join(_IN_COMFYUI)})\.(transformer\.)?"
)


@dataclass(frozen=True)
class Part:
    """Some of an adapter's tensors."""

    adapter: str | os.PathLike[str] | Mapping[str, Tensor]
    keys: Mapping[str, str]
    """For each of its keys in the adapter, the key to read it by."""
    encoder: str | None
    """The name of the text encoder that it is for, or None for the denoiser."""

    def of(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {new: tensors[old] for old, new in self.keys.items()}


def divided(keys: Iterable[str], encoders: Sequence[str]) -> dict[str | None, dict[str, str]]:
    """``Part.keys`` for each of these text encoders that the adapter has keys for, and the rest under None.

    kohya's scripts number the encoders as Stable Diffusion 3 has them, so a third is a pipeline's last.
    """
    parts: dict[str | None, dict[str, str]] = {}
    for key in keys:
        name = None
        if found := _PREFIX.match(str(key)):
            number = int(found["kohya"] or found["number"] or _IN_COMFYUI.get(found["comfyui"], 1))
            numbered = {1: "text_encoder", 3: max(encoders, default="")}
            name = found["name"] or numbered.get(number, f"text_encoder_{number}")
        if found and name in encoders:
            # The new prefix says, as the old did, that alpha defaults to the rank.
            parts.setdefault(name, {})[key] = f"transformer.{key[found.end() :]}"
        else:
            parts.setdefault(None, {})[key] = key
    return parts
