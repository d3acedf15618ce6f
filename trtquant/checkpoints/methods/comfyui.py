"""Reads ComfyUI's quantized files.

A layer is marked as quantized by a ``comfy_quant`` tensor, by ``_quantization_metadata`` in the header, or in
older files by a ``scaled_fp8`` tensor.
"""

import functools
from typing import Literal

import torch

from trtquant.checkpoints.layer_tensors import Loaded, Reader, SavedLayer
from trtquant.checkpoints.quantization_config import Description
from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.core.wording import dims
from trtquant.formats import ActivationQuant, QuantizedLayer
from trtquant.formats.activation import MX_BLOCK, NVFP4_BLOCK
from trtquant.formats.layer import multiplier
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers import comfy_layout as layout

SOURCE = "comfyui"
WEIGHT_SCALE, INPUT_SCALE = ("weight_scale", "scale_weight"), ("input_scale", "scale_input")
"""ComfyUI's current and older key names. Conversion tools mix the two."""


class _Rotation(json_metadata.Closed):
    convrot: bool = False
    convrot_groupsize: int = 256


class _Marker(_Rotation):
    format: Literal["float8_e4m3fn", "float8_e5m2", "nvfp4", "mxfp8", "int8_tensorwise"]
    full_precision_matrix_mult: bool = False
    params: _Rotation | None = None
    # Some conversion tools add these fields, which repeat what the tensors and the module show.
    group_size: int | None = None
    per_row: bool = False
    orig_dtype: str | None = None
    orig_shape: list[int] | None = None


def reader(saved: SavedLayer, description: Description) -> Reader | None:
    table = description.comfy_layers
    if saved.has("comfy_quant"):
        return _by_tensor
    if table is not None and saved.name in table.rows:
        return functools.partial(_read, settings=table.rows[saved.name], place=table.place)
    covering = [prefix for prefix in description.legacy_markers if saved.name.startswith(prefix)]
    if covering and saved.has("scale_weight", "scale_input") and saved.has_codes:
        # A scaled_fp8 tensor of two elements asks for full-precision matmuls.
        is_full = description.legacy_markers[max(covering, key=len)] == 2
        return functools.partial(_legacy, full_precision=is_full)
    return None


def _by_tensor(saved: SavedLayer) -> Loaded:
    marker = json_metadata.from_tensor(saved.take("comfy_quant"), "its comfy_quant")
    return _read(saved, marker, "its comfy_quant")


def _legacy(saved: SavedLayer, *, full_precision: bool) -> Loaded:
    weight = layout.fp8(saved.take("weight"), saved.scalar("scale_weight"))
    return Loaded(QuantizedLayer(saved.name, SOURCE, weight, _inputs(saved, weight.format, full_precision)))


def _read(saved: SavedLayer, settings: object, place: str) -> Loaded:
    marker = json_metadata.validated(_Marker, settings, place)
    data, format = saved.take("weight"), marker.format
    scale = saved.present(*WEIGHT_SCALE)
    rotation = marker if marker.convrot or marker.params is None else marker.params
    block = {"nvfp4": NVFP4_BLOCK, "mxfp8": MX_BLOCK}.get(format)
    has_other_block = block and marker.group_size not in (None, block)
    if has_other_block or (rotation.convrot and format != "int8_tensorwise"):
        raise InputError(f"its marker has a rotation or a group_size that {format} lacks. {SAME_CHECKPOINT}")
    if block is not None and data.ndim != 2:
        raise InputError(f"its {format} weight is {dims(data.shape)}, not a matrix. {SAME_CHECKPOINT}")
    if format == "nvfp4":
        scales = saved.take(scale), saved.scalar("weight_scale_2")
        weight = layout.nvfp4(data, *scales, saved.matrix_shape(data, 2))
    elif format == "mxfp8":
        weight = layout.mxfp8(data, saved.take(scale), saved.matrix_shape(data, 1))
    elif format == "int8_tensorwise":
        weight = layout.int8(data, saved.scales(scale), or_one=not (rotation.convrot or marker.per_row))
    else:
        codes = data.view(getattr(torch, format)) if data.dtype == torch.uint8 else data
        if codes.dtype != getattr(torch, format):
            raise InputError(f"its weight is {data.dtype}, but its marker says {format}. {SAME_CHECKPOINT}")
        weight = layout.fp8(codes, saved.scalar(scale))
    inputs = _inputs(saved, weight.format, marker.full_precision_matrix_mult)
    pre_scale = multiplier(saved.optional("pre_quant_scale"))
    size = rotation.convrot_groupsize if rotation.convrot else 0
    return Loaded(QuantizedLayer(saved.name, SOURCE, weight, inputs, multiplier=pre_scale, rotation=size))


def _inputs(saved: SavedLayer, format: str, full_precision: bool) -> ActivationQuant | None:
    key = saved.present(*INPUT_SCALE)
    saved.unused.add(key)  # This has no effect if the scale is taken below.
    if full_precision:
        return None
    if format in ("int8", "mxfp8"):  # These formats compute the input's scale at run time.
        return layout.INT8_INPUTS if format == "int8" else ActivationQuant(format)
    if saved.has(key):
        return saved.activation(format, key)
    return layout.uncalibrated_inputs(format)
