"""transformers' own ``fp8`` method, which DeepSeek's and Qwen's checkpoints use."""

import functools
from typing import Annotated, Literal

import torch
from pydantic import Field

from trtquant import metadata
from trtquant.checkpoints.description import Config
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, QuantizedLayer, assembly
from trtquant.formats.weight import SAME_CHECKPOINT

SOURCE = "transformers"
_POWERS_OF_TWO = "The source's kernels may round each input scale up to a power of two. The engine does not."
_Size = Annotated[int, Field(ge=1, le=1 << 16)]


class _Config(metadata.Lenient):
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: Annotated[list[_Size], Field(min_length=2, max_length=2)] | None = None
    scale_fmt: Literal["float", "ue8m0"] | None = None
    fmt: Literal["e4m3"] = "e4m3"


def reader(config: Config) -> Reader:
    data = metadata.lowered(config.data, "activation_scheme")
    if isinstance(data.get("weight_block_size"), tuple):
        data["weight_block_size"] = list(data["weight_block_size"])
    return functools.partial(_read, config=metadata.validated(_Config, data, config.place))


def _read(entry: Entry, *, config: _Config) -> Stored:
    codes = entry.take("weight", ndim=2)
    if codes.dtype != torch.float8_e4m3fn:
        raise InputError(f"its FP8 weight is {codes.dtype}. {SAME_CHECKPOINT}")
    # Despite its name, weight_scale_inv multiplies. AutoFP8 wrote the other names, under the same method.
    key = entry.spelled("weight_scale_inv", "weight_scale")
    if config.scale_fmt == "ue8m0" and entry.has(key) and entry.tensors[key].dtype == torch.uint8:
        entry.tensors[key] = entry.tensors[key].view(torch.float8_e8m0fnu)
    scales, sizes = entry.scales(key), config.weight_block_size
    if sizes is None and scales.numel() > 1 and key == "weight_scale_inv":
        sizes = [128, 128]  # transformers' default.
    if sizes is None:
        weight = assembly.eight_bit(codes, assembly.per_row(scales, codes, or_one=True))
    else:
        weight = assembly.eight_bit(codes, scales, (sizes[0], sizes[1]))
    if config.activation_scheme == "static":
        activation = entry.inputs("fp8", entry.spelled("activation_scale", "input_scale"))
        return Stored(QuantizedLayer(entry.name, SOURCE, weight, activation))
    entry.unused |= {"input_scale", "activation_scale"}
    activation = ActivationQuant("fp8", span=sizes[1] if sizes and sizes[1] < codes.shape[1] else "row")
    is_exact = config.scale_fmt != "ue8m0"
    return Stored(
        QuantizedLayer(entry.name, SOURCE, weight, activation, "" if is_exact else _POWERS_OF_TWO, is_exact)
    )
