"""Hugging Face directories and ids: fetches the files, and makes the empty model of a config.json."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trtquant import metadata
from trtquant.errors import InputError, blaming_input, require
from trtquant.families.causal import is_causal
from trtquant.readers.found import derives_from
from trtquant.tensor_files import Checkpoint

LAYER_LIMIT = 10_000
BUFFER_LIMIT = 4 << 30
NEEDS_TRUST = "Check the name or the files. Remote code needs trust=True, or --trust."
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def is_hub_id(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None and not name.endswith(
        (".safetensors", ".json")
    )


def download(name: str, *, weights: bool = True) -> Path:
    hub = require("huggingface_hub", "A Hugging Face id", "huggingface")
    with blaming_input(f"{name}: no such file or directory, and the hub did not give it", "Check the name."):
        outline = ["*config.json", "*map.json", "model_index.json"]
        root = Path(hub.snapshot_download(name, allow_patterns=outline, ignore_patterns=["*/*"]))
        if (root / "config.json").is_file() or not (root / "model_index.json").is_file():
            wanted, unwanted = ["*.json", "*.safetensors"] if weights else outline, ["*/*", "consolidated*"]
        else:  # A diffusers pipeline, of which only the denoiser is needed, and not its variants.
            kinds = ("*.json", "*model.safetensors", "*[0-9].safetensors") if weights else ("config.json",)
            wanted = [
                "vae/config.json",
                *(f"{part}/{kind}" for part in ("transformer", "unet") for kind in kinds),
            ]
            unwanted = ["*.fp16*", "*.bf16*"]
        return Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))


def configuration(directory: Path, location: str, *, trust: bool) -> Any:
    """``location`` is the directory or the id, where transformers looks for remote code."""
    transformers = require("transformers", "A Hugging Face model", "huggingface")
    data = metadata.read(directory / "config.json")
    check_counts(data)
    with blaming_input("transformers cannot read its configuration", NEEDS_TRUST):
        if data.get("model_type") in transformers.CONFIG_MAPPING and not (trust and "auto_map" in data):
            # From what was parsed here, so that any encoding of the file will do.
            config = transformers.CONFIG_MAPPING[data["model_type"]].from_dict(data)
            config.name_or_path = location
            return config
        return transformers.AutoConfig.from_pretrained(location, trust_remote_code=trust)


def model_class(config: Any) -> Any:
    """The class that saved the checkpoint, so that its head is kept."""
    transformers = sys.modules["transformers"]
    named = getattr(transformers, str((config.architectures or ["AutoModel"])[0]), None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    return (
        transformers.AutoModelForCausalLM if is_causal(config.architectures or ()) else transformers.AutoModel
    )


def empty_model(
    directory: Path, checkpoint: Checkpoint, location: str, dtype: torch.dtype | None, *, trust: bool
) -> nn.Module:
    """Its parameters are on the meta device. Buffers that no checkpoint holds have their values."""
    config = configuration(directory, location, trust=trust)
    accelerate = require("accelerate", "A Hugging Face model", "huggingface")
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    dtype = next((kind for kind in (dtype, config.dtype) if kind in _FLOATS), None) or stored_type(checkpoint)
    cls = model_class(config)
    make = getattr(cls, "_from_config", None) or functools.partial(cls.from_config, trust_remote_code=trust)
    with blaming_input("transformers cannot make the model of its config.json", NEEDS_TRUST):
        with torch.device("meta"):
            check_sizes(make(config, dtype=dtype), checkpoint)
        with accelerate.init_empty_weights(include_buffers=False):
            model = make(config, dtype=dtype)
        model.tie_weights()
        if model.can_generate() and (path := directory / "generation_config.json").is_file():
            model.generation_config = sys.modules["transformers"].GenerationConfig.from_dict(
                metadata.read(path)
            )
    wide = {
        *(model._keep_in_fp32_modules_strict or ()),
        *(model._keep_in_fp32_modules or () if dtype == torch.float16 else ()),
    }
    for name, parameter in model.named_parameters():
        if wide & set(name.split(".")) and parameter.is_floating_point():
            parameter.data = parameter.data.float()
    module: nn.Module = model.eval()
    return module


def computed_buffers(model: Any, keys: list[str]) -> dict[str, torch.Tensor]:
    """Such as a rotary embedding's frequencies, for a model that was made on the meta device."""
    if not keys or not derives_from(type(model), "transformers", "PreTrainedModel"):
        return {}
    accelerate = require("accelerate", "A Hugging Face model", "huggingface")
    with (
        blaming_input("transformers cannot compute the model's buffers", "Make the model on the CPU."),
        accelerate.init_empty_weights(include_buffers=False),
    ):
        buffers = dict(type(model)(model.config).named_buffers())
    return {key: buffers[key] for key in keys if key in buffers}


def renaming(model: Any) -> Callable[[str], str]:
    """transformers has renamed the parts of many models since their checkpoints were saved."""
    if not derives_from(type(model), "transformers", "PreTrainedModel"):
        return str
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    keys = dict.fromkeys(model.state_dict(), True)
    base, starts = model.base_model_prefix, {".".join(key.split(".")[:2]) for key in keys}

    def rename(key: str) -> str:
        renamed: str = rename_source_key(key, renamings, [], base, keys)[0]
        if key in keys and renamed not in keys:
            return key
        # transformers adds or removes the base model's prefix only for a key that the model has.
        choices = renamed, f"{base}.{renamed}", renamed.removeprefix(f"{base}.")
        return next((choice for choice in choices if ".".join(choice.split(".")[:2]) in starts), renamed)

    return rename


def stored_type(checkpoint: Checkpoint) -> torch.dtype:
    """That of its largest dense tensor. A quantized layer's scales may be larger, and are often float32."""
    dense = [x for key, x in checkpoint.tensors.items() if key.endswith((".weight", ".bias"))]
    floats = [x for x in dense if x.dtype in _FLOATS] or checkpoint.tensors.values()
    return next(
        (x.dtype for x in sorted(floats, key=torch.numel, reverse=True) if x.dtype in _FLOATS), torch.float32
    )


def check_counts(config: dict[str, Any]) -> None:
    for key, count in _counts(config, depth=4):
        if count > LAYER_LIMIT:
            raise InputError(f"in config.json, {key} is {count}, over the limit of {LAYER_LIMIT}. Mend it.")


def _counts(data: dict[str, Any], depth: int) -> Iterator[tuple[str, int]]:
    """Python makes an object for each of these, which the meta device does not prevent."""
    for key, value in data.items():
        if isinstance(value, dict) and depth:
            yield from _counts(value, depth - 1)
        elif re.search("layers?$|experts$|^depths?$|blocks$|layers_per", key):
            yield from (
                (key, n) for n in (value if isinstance(value, list) else [value]) if isinstance(n, int)
            )


def check_sizes(model: nn.Module, checkpoint: Checkpoint) -> None:
    claimed, buffers = sum(p.numel() for p in model.parameters()), sum(b.nbytes for b in model.buffers())
    held = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if claimed > 8 * held + (1 << 26):
        raise InputError(
            f"config.json describes {claimed} weights, which its {held} bytes cannot hold. "
            "Fetch all the files from the same revision."
        )
    if buffers > BUFFER_LIMIT:
        raise InputError(
            f"config.json asks for {buffers} bytes of buffers, over the limit of 4 GiB. Mend it."
        )
