"""Reads AutoAWQ's checkpoints in its GEMM layout, which is the usual one on the Hugging Face hub."""

import functools
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from trtquant.checkpoints.layer_tensors import Loaded, Reader, SavedLayer
from trtquant.checkpoints.methods import integers
from trtquant.checkpoints.quantization_config import Config
from trtquant.core import json_metadata
from trtquant.core.errors import InputError

SOURCE = "awq"
_OTHER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "format": "version"}
_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class _Config(json_metadata.Lenient):
    bits: Literal[4] = 4
    group_size: Annotated[int, Field(ge=1, le=1 << 20)] | Literal[-1] = 128
    version: Literal["gemm"] = "gemm"
    zero_point: Literal[True] = True


def reader(config: Config) -> Reader:
    data = json_metadata.lowered(config.data, "version", "format", "backend")
    if data.get("backend") in ("llm-awq", "llm_awq"):
        raise InputError(f"{config.place}: trtquant cannot read llm-awq's packing. Use AutoAWQ's.")
    data = {name: data[other] for other, name in _OTHER_NAMES.items() if other in data} | data
    return functools.partial(_read, group=json_metadata.validated(_Config, data, config.place).group_size)


def _read(saved: SavedLayer, *, group: int) -> Loaded:
    codes, zeros = (_by_output(key, saved.take(key, ndim=2)) for key in ("qweight", "qzeros"))
    scales = saved.scales("scales", ndim=2)
    block = (1, codes.shape[1] if group == -1 else group)
    return Loaded(integers.grouped(saved.name, SOURCE, 4, codes, scales.t(), zeros, block))


def _by_output(key: str, words: Tensor) -> Tensor:
    """Unpacks to signed codes, with a row for each output channel.

    Each word holds eight output channels of one input channel, in the order 0, 2, 4, 6, 1, 3, 5, 7.
    """
    codes = integers.unpack_words(key, words, 4, 8 * words.shape[1])
    return integers.signed(codes.unflatten(1, (-1, 8))[..., _NIBBLE_OF_OUTPUT].flatten(1).t(), 4)
