"""GPTQ checkpoints, as AutoGPTQ, GPTQModel and Optimum write them."""

import functools
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from trtquant import metadata
from trtquant.checkpoints.description import Config
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.checkpoints.methods import integers
from trtquant.errors import InputError
from trtquant.formats.assembly import dims
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.metadata import matches

SOURCE = "gptq"
_OTHER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "format": "checkpoint_format"}


class _Widths(metadata.Lenient):
    bits: Literal[2, 3, 4, 8]
    group_size: Annotated[int, Field(ge=1, le=1 << 20)] | Literal[-1] = 128


class _Config(_Widths):
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False
    rotation: None = None
    adapter: None = None
    desc_act: bool = False
    dynamic: dict[str, dict[str, Any]] | None = None
    """GPTQModel's settings for the layers that a pattern matches."""


def reader(config: Config) -> Reader:
    data = metadata.lowered(config.data, "checkpoint_format", "format")
    data = {name: data[other] for other, name in _OTHER_NAMES.items() if other in data} | data
    return functools.partial(
        _read, config=metadata.validated(_Config, data, config.place), place=config.place
    )


def _read(entry: Entry, *, config: _Config, place: str) -> Stored:
    widths = _widths(entry.name, config, place)
    bits, words, scales = widths.bits, entry.take("qweight", ndim=2), entry.scales("scales")
    if scales.ndim != 2:
        raise InputError(f"scales has the wrong shape, {dims(scales.shape)}. {SAME_CHECKPOINT}")
    groups = entry.take("g_idx", ndim=1) if config.desc_act or entry.has("g_idx") else None
    columns = entry.shape[-1] if entry.shape else len(words) * 32 // bits if groups is None else len(groups)
    codes = integers.unpack_words("qweight", words.t(), bits, columns)
    zeros = _zeros(entry.take("qzeros"), bits, len(codes), less_one=config.checkpoint_format == "gptq")
    block = (1, columns if widths.group_size == -1 else widths.group_size)
    parts = integers.signed(codes, bits), scales.t(), integers.signed(zeros, bits).t()
    return Stored(integers.grouped(entry.name, SOURCE, bits, *parts, block, groups))


def _widths(name: str, config: _Config, place: str) -> _Widths:
    for pattern, changes in (config.dynamic or {}).items():
        if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), name):
            return metadata.validated(_Widths, config.model_dump() | changes, place)
    return config


def _zeros(words: Tensor, bits: int, count: int, *, less_one: bool) -> Tensor:
    """The first format stores each zero point less one, so a word with a 0 among them is not what it seems.

    GPTQModel subtracts from the whole word, which borrows from the next code, and adds it back on loading.
    """
    if less_one and 32 % bits == 0 and words.dtype == torch.int32:
        ones = torch.tensor(sum(1 << shift for shift in range(0, 32, bits)), dtype=torch.int32)
        return integers.unpack_words("qzeros", words + ones, bits, count)
    return (integers.unpack_words("qzeros", words, bits, count) + int(less_one)) & ((1 << bits) - 1)
