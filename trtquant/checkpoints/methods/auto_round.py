"""Reads AutoRound's checkpoints of integer weights, which use GPTQ's or AWQ's packing."""

import functools
from typing import Annotated, Any, Literal

from pydantic import Field

from trtquant.checkpoints.layer_tensors import Loaded, Reader, SavedLayer
from trtquant.checkpoints.methods import awq, gptq
from trtquant.checkpoints.quantization_config import Config
from trtquant.core import json_metadata
from trtquant.core.errors import InputError

# gptq stores each zero point minus one, and gptq_v2 stores it as it is.
_PACKINGS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_Empty = Annotated[dict[str, Any], Field(max_length=0)]


class _Scheme(json_metadata.Lenient):
    bits: int
    group_size: int = 128
    data_type: Literal["int", "int_sym", "int_asym"] = "int"
    act_bits: Literal[16, 32] = 16
    rotation_config: _Empty = Field(default_factory=dict)
    hadamard_config: _Empty = Field(default_factory=dict)


class _Config(_Scheme):
    packing_format: str | None = None
    backend: str = "auto"
    """Older AutoRound releases named the packing here."""
    extra_config: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings for particular layers, by name or by regular expression."""


def reader(config: Config) -> Reader:
    settings = json_metadata.validated(_Config, json_metadata.lowered(config.data), config.place)
    if (packing := settings.packing_format or settings.backend) not in _PACKINGS:
        raise InputError(
            f"{config.place}: trtquant cannot read AutoRound's packing {packing[:80]}. Export the model in "
            "the format auto_gptq, auto_awq or llm_compressor."
        )
    return functools.partial(_read, settings=settings, packing=_PACKINGS[packing], place=config.place)


def _read(saved: SavedLayer, *, settings: _Config, packing: str, place: str) -> Loaded:
    extra = settings.extra_config
    patterns = (pattern for pattern in extra if not pattern.replace(".", "_").isidentifier())
    matching = (pattern for pattern in patterns if json_metadata.matches(f".*?(?:{pattern})", saved.name))
    changes = extra.get(saved.name) or extra.get(next(matching, ""), {})
    common = settings.model_dump(include=set(_Scheme.model_fields))
    scheme = json_metadata.validated(_Scheme, common | json_metadata.lowered(changes), place)
    data = {"bits": scheme.bits, "group_size": scheme.group_size}
    if packing == "awq":
        return awq.reader(Config("awq", data, place))(saved)
    return gptq.reader(Config("gptq", data | {"checkpoint_format": packing}, place))(saved)
