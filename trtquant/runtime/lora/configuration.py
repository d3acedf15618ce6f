"""Reads PEFT's settings for an adapter, from the safetensors header or from adapter_config.json."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.core.paths import weight_files

NAME = "adapter_config.json"
PEFT_FILE = "adapter_model.safetensors"
OWN_DIRECTORY = f"Put the file in a directory of its own, with the {NAME} that was saved with it"

_Number = TypeVar("_Number", int, float)
_DENOISERS = ("transformer.", "unet.")
_VARIANTS = (
    *("use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config"),
    *("kasa_config", "layer_replication", "target_parameters", "trainable_token_indices"),
)
# Every other value of init_lora_weights also changes the base weights, which an engine cannot do.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_TYPES = ("LORA", "LOHA", "LOKR")
KINDS = "trtquant takes LoRA, LoCon, LoHa, LoKr and DoRA."


class Config(json_metadata.Lenient):
    r: int | None = None
    rank_pattern: dict[str, int] = {}  # noqa: RUF012  pydantic copies it.
    lora_alpha: float | None = None
    alpha: float | None = None
    """What LoHa and LoKr call ``lora_alpha``."""
    alpha_pattern: dict[str, float] = {}  # noqa: RUF012
    use_rslora: bool = False
    init_lora_weights: bool | str = True

    def scale(self, layer: str, rank: int | None, default: float | None) -> float | None:
        """The factor on a layer's change, or None if neither this nor ``default`` gives an alpha.

        A LoKr of two whole factors shows no rank, and PEFT then divides by the configured one.
        """
        if rank is None:
            rank = _for_layer(self.rank_pattern, layer, self.r)
        elif self.r is not None and rank not in (self.r, *self.rank_pattern.values()):
            raise InputError(
                f"it has rank {rank} and its configuration says {self.r}, so the configuration belongs to "
                f"another adapter. {OWN_DIRECTORY}."
            )
        usual = next((x for x in (self.lora_alpha, self.alpha) if x is not None), default)
        if (alpha := _for_layer(self.alpha_pattern, layer, usual)) is None or not rank:
            return None
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _for_layer(patterns: Mapping[str, _Number], layer: str, usual: _Number | None) -> _Number | None:
    matching = (p for p in patterns if json_metadata.matches(rf"(.*\.)?({p})$", layer))
    return patterns.get(next(matching, layer), usual)


def in_header(header: Mapping[str, str], encoder: str | None = None) -> Config | None:
    """The settings that diffusers stores in a file's header, under a prefix for each model of a pipeline."""
    data = json_metadata.parse(
        header.get("lora_adapter_metadata", "{}"), "the lora_adapter_metadata in its header"
    )
    starts = _DENOISERS if encoder is None else f"{encoder}."
    own = {key.partition(".")[2]: value for key, value in data.items() if key.startswith(starts)}
    data = own or {key: value for key, value in data.items() if "." not in key}
    return _known_kind(data, "its header") if data else None


def is_for(file: Path) -> bool:
    """Whether an adapter_config.json in this file's directory can only belong to this file."""
    return file.is_dir() or file.name.lower() == PEFT_FILE or set(weight_files(file.parent)) <= {file}


def read(path: Path) -> Config:
    return _known_kind(json_metadata.read(path), NAME)


def check_ambiguous(path: Path) -> None:
    """Checks an adapter_config.json that may belong to the adapter's file, or to another file beside it.

    The configuration is not applied, and the caller gives the alpha. That is safe only if it sets nothing
    else that would change the result.
    """
    doubt = f"{path} may be for this file or for another one there"
    try:
        config = read(path)
    except InputError as error:
        raise InputError(f"{doubt}. If for another, move this file. If for this one: {error}") from error
    if config.use_rslora or config.alpha_pattern:
        raise InputError(f"{doubt}, and sets use_rslora or alpha_pattern. {OWN_DIRECTORY}.")


def _known_kind(data: Mapping[str, Any], place: str) -> Config:
    if str(data.get("peft_type") or "LORA").upper() not in _TYPES:
        raise InputError(f"it is a {data['peft_type']} adapter. {KINDS}")
    if variants := [name for name in _VARIANTS if data.get(name)]:
        raise InputError(f"{place} sets {variants[0]}. {KINDS}")
    config = json_metadata.validated(Config, json_metadata.lowered(data), place)
    if config.init_lora_weights not in _PLAIN_INITS:
        raise InputError(
            f"it was initialized with {config.init_lora_weights}, which also changes the base weights. Save "
            "it with PEFT's path_initial_model_for_weight_conversion, which converts it to plain LoRA."
        )
    return config
