"""Reads the checkpoints that ModelOpt's ``export_hf_checkpoint`` writes."""

import functools
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from trtquant.checkpoints.layer_tensors import Loaded, Reader, SavedLayer
from trtquant.checkpoints.quantization_config import Config
from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight, constructors
from trtquant.formats.activation import MX_BLOCK, NVFP4_BLOCK
from trtquant.formats.layer import multiplier
from trtquant.formats.packing import pack
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers.modelopt_compressed import block_float
from trtquant.readers.modelopt_quantizer import SOURCE

# For each quant_algo: the weight's format, the input's format, and the default block size.
_ALGORITHMS: dict[str, tuple[str, str | None, int | None]] = {
    "FP8": ("fp8", "fp8", None),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", "fp8 per token", None),
    "FP8_PB_WO": ("fp8", None, 128),
    "W8A16": ("int8", None, None),
    "W8A8_SQ_PER_CHANNEL": ("int8", "int8", None),
    "W4A16_AWQ": ("int4", None, 128),
    "W4A8_AWQ": ("int4", "fp8", 128),
    "NVFP4": ("nvfp4", "nvfp4", NVFP4_BLOCK),
    "NVFP4_AWQ": ("nvfp4", "nvfp4", NVFP4_BLOCK),
    "W4A16_NVFP4": ("nvfp4", None, NVFP4_BLOCK),
    "W4A8_NVFP4_FP8": ("nvfp4", "fp8", 32),
    "MXFP8": ("mxfp8", "mxfp8", MX_BLOCK),
    "MXFP4": ("mxfp4", "mxfp4", MX_BLOCK),
    "W4A16_MXFP4": ("mxfp4", None, MX_BLOCK),
    "W4A8_MXFP4_FP8": ("mxfp4", "fp8", MX_BLOCK),
}
_MIXED = "MIXED_PRECISION"
_NO_INPUT_SCALE = "The export has no input_scale for this layer, so its input stays unquantized."


class _Algorithm(json_metadata.Lenient):
    quant_algo: str | None = None
    group_size: Annotated[int, Field(ge=0, le=1 << 16)] | None = None


class _Config(_Algorithm):
    quantized_layers: dict[str, Any] = Field(default_factory=dict)


def reader(config: Config) -> Reader:
    settings = config.validated(_Config)
    if settings.quant_algo not in (None, _MIXED):  # None means that only the KV cache is quantized.
        _formats(settings, config.place)
    return functools.partial(_read, settings=settings, config=config)


def _formats(algorithm: _Algorithm, place: str) -> tuple[str, str | None, int | None]:
    if (name := str(algorithm.quant_algo).upper()) not in _ALGORITHMS:
        raise InputError(
            f"trtquant cannot read ModelOpt's quant_algo {name[:80]}, which {place} names. "
            f"Export with one of {', '.join(_ALGORITHMS)}."
        )
    return _ALGORITHMS[name]


def _read(saved: SavedLayer, *, settings: _Config, config: Config) -> Loaded:
    algorithm: _Algorithm = settings
    if settings.quant_algo == _MIXED:
        if saved.name not in settings.quantized_layers:
            raise InputError(f"{config.place} does not list it in quantized_layers. {SAME_CHECKPOINT}")
        algorithm = json_metadata.validated(_Algorithm, settings.quantized_layers[saved.name], config.place)
    format, inputs, block = _formats(algorithm, config.place)
    if format == "nvfp4" and config.in_header:
        raise InputError(
            "ModelOpt has rewritten this file for another runtime, and does not record whether it swizzled "
            "the NVFP4 scales. Export without enable_swizzle_layout, padding_strategy and the layer metadata."
        )
    weight = _weight(saved, format, block and (algorithm.group_size or block), is_per_tensor=inputs == "fp8")
    rounding = saved.activation("fp8", "weight_scale_2") if (format, inputs) == ("int4", "fp8") else None
    activation, note = None, ""
    if inputs in ("mxfp8", "mxfp4"):
        activation = ActivationQuant(inputs)
    elif inputs == "fp8 per token":
        activation = (
            saved.activation("fp8") if saved.has("input_scale") else ActivationQuant("fp8", span="row")
        )
    elif inputs is not None:
        # ModelOpt also writes FP8 and NVFP4_AWQ for a model whose inputs it did not quantize.
        if saved.has("input_scale") or str(algorithm.quant_algo).upper() not in ("FP8", "NVFP4_AWQ"):
            activation = saved.activation(inputs)
        else:
            note = _NO_INPUT_SCALE
    scale = multiplier(saved.optional("pre_quant_scale"))
    return Loaded(
        QuantizedLayer(
            saved.name, SOURCE, weight, activation, note, multiplier=scale, weight_rounding=rounding
        )
    )


def _weight(saved: SavedLayer, format: str, block: int | None, *, is_per_tensor: bool) -> QuantizedWeight:
    data = saved.take("weight", ndim=None if block is None else 2)
    if format in ("fp8", "int8"):
        if data.dtype != (torch.int8 if format == "int8" else torch.float8_e4m3fn):
            raise InputError(f"its {format} weight is {data.dtype}. {SAME_CHECKPOINT}")
        scales = saved.scales("weight_scale")
        if block is None:
            return constructors.eight_bit(data, constructors.per_row(scales, data, or_one=is_per_tensor))
        return constructors.eight_bit(data, scales, (block, block))
    assert block is not None
    if format == "int4":
        return _int4(data, saved.scales("weight_scale"), block)
    global_scale = saved.scalar("weight_scale_2") if format == "nvfp4" else None
    shape = saved.matrix_shape(data, 1 if format == "mxfp8" else 2)
    return block_float(format, shape, data, saved.take("weight_scale"), block, global_scale)


def _int4(data: Tensor, scales: Tensor, block: int) -> QuantizedWeight:
    """Repacks ``[N / 2, K]`` bytes, each of which holds the codes of two rows in two's complement."""
    if data.dtype != torch.uint8:
        raise InputError(f"its int4 weight is {data.dtype}, not uint8. {SAME_CHECKPOINT}")
    biased = data ^ 0x88
    codes = pack(torch.stack([biased & 0xF, biased >> 4], dim=1).flatten(), 4)
    shape = 2 * len(data), data.shape[1]
    return constructors.in_blocks("int4", Element.INT4, shape, codes, scales, (1, block))
