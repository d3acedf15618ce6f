"""Loads the processor that was saved with a transformers model, which turns pictures or sound into inputs."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from trtquant.core import json_metadata
from trtquant.core.errors import InputError, blaming_input, require
from trtquant.core.paths import is_hub_id

Medium = Literal["image", "audio"]
WHOLE = "_trtquant_whole"
"""The attribute of an encoder that is built without its decoder. It holds the whole model's location."""
_FILES = ("preprocessor_config.json", "processor_config.json")


def location_of(model: Any) -> str:
    """The directory or id that the model was loaded from. It is empty for a model that was made in code."""
    return str(vars(model).get(WHOLE) or model.config.name_or_path)


def load(model: Any, medium: Medium, *, trust: bool = False) -> Any:
    """The ``InputError`` for a missing processor has no way out in it, since that depends on the caller."""
    path = Path(location := location_of(model))
    is_local = bool(location) and path.is_dir()
    if not (any((path / name).is_file() for name in _FILES) if is_local else is_hub_id(location)):
        raise InputError(f"the model has no {_FILES[0]}.")
    transformers = require("transformers", "A processor", "huggingface")
    if medium == "image":
        require("PIL", "An image processor", "huggingface")
    auto = transformers.AutoImageProcessor if medium == "image" else transformers.AutoFeatureExtractor
    readable = json_metadata.for_transformers(path) if is_local else nullcontext(location)
    with (
        blaming_input("transformers cannot load the model's processor", "Check its files."),
        readable as place,
    ):
        return auto.from_pretrained(str(place), trust_remote_code=trust)


def applied(processor: Any, medium: Medium, item: Any) -> dict[str, Tensor]:
    """The inputs for one PIL picture, or for one array of mono sound at the processor's rate."""
    with blaming_input("the model's processor fails"):
        rate = {"sampling_rate": processor.sampling_rate} if medium == "audio" else {}
        result = processor(item, return_tensors="pt", **rate)
    return {name: x for name, x in result.items() if torch.is_tensor(x)}
