"""Reads GPTQ checkpoints, as AutoGPTQ, GPTQModel and Optimum write them."""

import functools
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from trtquant.checkpoints.layer_tensors import Loaded, Reader, SavedLayer
from trtquant.checkpoints.methods import integers
from trtquant.checkpoints.quantization_config import Config
from trtquant.core import json_metadata

SOURCE = "gptq"
_OTHER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "format": "checkpoint_format"}


class _Widths(json_metadata.Lenient):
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
    data = json_metadata.lowered(config.data, "checkpoint_format", "format")
    data = {name: data[other] for other, name in _OTHER_NAMES.items() if other in data} | data
    settings = json_metadata.validated(_Config, data, config.place)
    return functools.partial(_read, config=settings, place=config.place)


def _read(saved: SavedLayer, *, config: _Config, place: str) -> Loaded:
    widths = _widths(saved.name, config, place)
    bits, words, scales = widths.bits, saved.take("qweight", ndim=2), saved.scales("scales", ndim=2)
    groups = saved.take("g_idx", ndim=1) if config.desc_act or saved.has("g_idx") else None
    columns = saved.shape[-1] if saved.shape else len(words) * 32 // bits if groups is None else len(groups)
    codes = integers.unpack_words("qweight", words.t(), bits, columns)
    zeros = _zeros(saved.take("qzeros"), bits, len(codes), minus_one=config.checkpoint_format == "gptq")
    block = (1, columns if widths.group_size == -1 else widths.group_size)
    parts = integers.signed(codes, bits), scales.t(), integers.signed(zeros, bits).t()
    return Loaded(integers.grouped(saved.name, SOURCE, bits, *parts, block, groups))


def _widths(name: str, config: _Config, place: str) -> _Widths:
    for pattern, changes in (config.dynamic or {}).items():
        if not pattern.startswith("-:") and json_metadata.matches(pattern.removeprefix("+:"), name):
            return json_metadata.validated(_Widths, config.model_dump() | changes, place)
    return config


def _zeros(words: Tensor, bits: int, count: int, *, minus_one: bool) -> Tensor:
    """Unpacks the zero points. GPTQ's first format stores each of them minus one.

    GPTQModel subtracts the ones from the whole word, so a zero point of 0 borrows from its neighbour. Adding
    them back to the whole word, as GPTQModel does on loading, undoes that.
    """
    if minus_one and 32 % bits == 0 and words.dtype == torch.int32:
        ones = torch.tensor(sum(1 << shift for shift in range(0, 32, bits)), dtype=torch.int32)
        return integers.unpack_words("qzeros", words + ones, bits, count)
    return (integers.unpack_words("qzeros", words, bits, count) + int(minus_one)) & ((1 << bits) - 1)
