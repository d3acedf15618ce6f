"""AutoAWQ's checkpoints in its GEMM arrangement, which is what the hub holds."""

import functools
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from trtquant import metadata
from trtquant.checkpoints.description import Config
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.checkpoints.methods import integers
from trtquant.errors import InputError
from trtquant.formats.assembly import dims
from trtquant.formats.weight import SAME_CHECKPOINT

SOURCE = "awq"
_OTHER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "format": "version"}
_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class _Config(metadata.Lenient):
    bits: Literal[4] = 4
    group_size: Annotated[int, Field(ge=1, le=1 << 20)] | Literal[-1] = 128
    version: Literal["gemm"] = "gemm"
    zero_point: Literal[True] = True


def reader(config: Config) -> Reader:
    data = metadata.lowered(config.data, "version", "format", "backend")
    if data.get("backend") in ("llm-awq", "llm_awq"):
        raise InputError(
            f"{config.place}: trtquant cannot read llm-awq's packing. Use an AutoAWQ checkpoint."
        )
    data = {name: data[other] for other, name in _OTHER_NAMES.items() if other in data} | data
    return functools.partial(_read, group=metadata.validated(_Config, data, config.place).group_size)


def _read(entry: Entry, *, group: int) -> Stored:
    codes, zeros = (_by_output(key, entry.take(key, ndim=2)) for key in ("qweight", "qzeros"))
    if (scales := entry.scales("scales")).ndim != 2:
        raise InputError(f"scales has the wrong shape, {dims(scales.shape)}. {SAME_CHECKPOINT}")
    block = (1, codes.shape[1] if group == -1 else group)
    return Stored(integers.grouped(entry.name, SOURCE, 4, codes, scales.t(), zeros, block))


def _by_output(key: str, words: Tensor) -> Tensor:
    """Signed, with a row for each output. A word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7 of one column."""
    codes = integers.unpack_words(key, words, 4, 8 * words.shape[1])
    return integers.signed(codes.unflatten(1, (-1, 8))[..., _NIBBLE_OF_OUTPUT].flatten(1).t(), 4)
