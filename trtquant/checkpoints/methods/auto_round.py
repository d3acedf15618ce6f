"""AutoRound's checkpoints of integer weights, which are in GPTQ's or AWQ's packing."""

import functools
from typing import Annotated, Any, Literal

from pydantic import Field

from trtquant import metadata
from trtquant.checkpoints.description import Config
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.checkpoints.methods import awq, gptq
from trtquant.errors import InputError

# The first GPTQ format stores each zero point less one.
_PACKINGS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_Empty = Annotated[dict[str, Any], Field(max_length=0)]


class _Scheme(metadata.Lenient):
    bits: int
    group_size: int = 128
    data_type: Literal["int", "int_sym", "int_asym"] = "int"
    act_bits: Literal[16, 32] = 16
    rotation_config: _Empty = Field(default_factory=dict)
    hadamard_config: _Empty = Field(default_factory=dict)


class _Config(_Scheme):
    packing_format: str | None = None
    backend: str = "auto"
    """Where earlier releases named the packing."""
    extra_config: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The settings of single layers, by name or by a regular expression."""


def reader(config: Config) -> Reader:
    settings = metadata.validated(_Config, metadata.lowered(config.data), config.place)
    if (packing := settings.packing_format or settings.backend) not in _PACKINGS:
        raise InputError(
            f"{config.place}: trtquant cannot read AutoRound's packing {packing[:80]}. Export the model in "
            "the format auto_gptq, auto_awq or llm_compressor."
        )
    return functools.partial(_read, settings=settings, packing=_PACKINGS[packing], place=config.place)


def _read(entry: Entry, *, settings: _Config, packing: str, place: str) -> Stored:
    extra = settings.extra_config
    patterns = (pattern for pattern in extra if not pattern.replace(".", "_").isidentifier())
    matching = (pattern for pattern in patterns if metadata.matches(f".*?(?:{pattern})", entry.name))
    changes = extra.get(entry.name) or extra.get(next(matching, ""), {})
    common = settings.model_dump(include=set(_Scheme.model_fields))
    scheme = metadata.validated(_Scheme, common | metadata.lowered(changes), place)
    data = {"bits": scheme.bits, "group_size": scheme.group_size}
    if packing == "awq":
        return awq.reader(Config("awq", data, place))(entry)
    return gptq.reader(Config("gptq", data | {"checkpoint_format": packing}, place))(entry)
