"""What ModelOpt's ``export_hf_checkpoint`` writes."""

import functools
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from trtquant import metadata
from trtquant.checkpoints.description import Config
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, Element, QuantizedLayer, QuantizedWeight, assembly
from trtquant.formats.activation import MX_BLOCK, NVFP4_BLOCK
from trtquant.formats.layer import multiplier
from trtquant.formats.packing import pack
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers.modelopt_compressed import block_float
from trtquant.readers.modelopt_quantizer import SOURCE

# The weight's format, the input's, and the size of a block where the configuration gives none.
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


class _Algorithm(metadata.Lenient):
    quant_algo: str | None = None
    group_size: Annotated[int, Field(ge=0, le=1 << 16)] | None = None


class _Config(_Algorithm):
    quantized_layers: dict[str, Any] = Field(default_factory=dict)


def reader(config: Config) -> Reader:
    settings = metadata.validated(_Config, dict(config.data), config.place)
    if settings.quant_algo not in (None, _MIXED):  # None: only the cache is quantized.
        _kinds(settings, config.place)
    return functools.partial(_read, settings=settings, config=config)


def _kinds(algorithm: _Algorithm, place: str) -> tuple[str, str | None, int | None]:
    if (name := str(algorithm.quant_algo).upper()) not in _ALGORITHMS:
        raise InputError(
            f"trtquant cannot read ModelOpt's quant_algo {name[:80]}, which {place} names. "
            f"Export with one of {', '.join(_ALGORITHMS)}."
        )
    return _ALGORITHMS[name]


def _read(entry: Entry, *, settings: _Config, config: Config) -> Stored:
    algorithm: _Algorithm = settings
    if settings.quant_algo == _MIXED:
        if entry.name not in settings.quantized_layers:
            raise InputError(f"{config.place} does not list it in quantized_layers. {SAME_CHECKPOINT}")
        algorithm = metadata.validated(_Algorithm, settings.quantized_layers[entry.name], config.place)
    format, inputs, block = _kinds(algorithm, config.place)
    if format == "nvfp4" and config.in_header:
        raise InputError(
            "ModelOpt has rewritten this file for another runtime, and does not record whether it swizzled "
            "the NVFP4 scales. Export without enable_swizzle_layout, padding_strategy and the layer metadata."
        )
    weight = _weight(entry, format, block and (algorithm.group_size or block), is_per_tensor=inputs == "fp8")
    rounding = entry.inputs("fp8", "weight_scale_2") if (format, inputs) == ("int4", "fp8") else None
    activation, note = None, ""
    if inputs in ("mxfp8", "mxfp4"):
        activation = ActivationQuant(inputs)
    elif inputs == "fp8 per token":
        activation = entry.inputs("fp8") if entry.has("input_scale") else ActivationQuant("fp8", span="row")
    elif inputs is not None:
        # ModelOpt gives these two names to a model whose inputs it did not quantize, too.
        if entry.has("input_scale") or str(algorithm.quant_algo).upper() not in ("FP8", "NVFP4_AWQ"):
            activation = entry.inputs(inputs)
        else:
            note = _NO_INPUT_SCALE
    scale = multiplier(entry.optional("pre_quant_scale"))
    return Stored(
        QuantizedLayer(
            entry.name, SOURCE, weight, activation, note, multiplier=scale, weight_rounding=rounding
        )
    )


def _weight(entry: Entry, format: str, block: int | None, *, is_per_tensor: bool) -> QuantizedWeight:
    data = entry.take("weight", ndim=None if block is None else 2)
    if format in ("fp8", "int8"):
        if data.dtype != (torch.int8 if format == "int8" else torch.float8_e4m3fn):
            raise InputError(f"its {format} weight is {data.dtype}. {SAME_CHECKPOINT}")
        scales = entry.scales("weight_scale")
        if block is None:
            return assembly.eight_bit(data, assembly.per_row(scales, data, or_one=is_per_tensor))
        return assembly.eight_bit(data, scales, (block, block))
    assert block is not None
    if format == "int4":
        return _int4(data, entry.scales("weight_scale"), block)
    global_scale = entry.scalar("weight_scale_2") if format == "nvfp4" else None
    shape = entry.matrix_shape(data, 1 if format == "mxfp8" else 2)
    return block_float(format, shape, data, entry.take("weight_scale"), block, global_scale)


def _int4(data: Tensor, scales: Tensor, block: int) -> QuantizedWeight:
    """``[N / 2, K]``: a byte holds two rows' codes, in two's complement."""
    if data.dtype != torch.uint8:
        raise InputError(f"its int4 weight is {data.dtype}, not uint8. {SAME_CHECKPOINT}")
    biased = data ^ 0x88
    codes = pack(torch.stack([biased & 0xF, biased >> 4], dim=1).flatten(), 4)
    return assembly.in_blocks("int4", Element.INT4, (2 * len(data), data.shape[1]), codes, scales, (1, block))
