"""ComfyUI's files, under each of its three markers."""

import dataclasses
import functools
from typing import Literal

import torch

from trtquant import metadata
from trtquant.checkpoints.description import Description
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, QuantizedLayer, assembly
from trtquant.formats.activation import MX_BLOCK, NVFP4_BLOCK
from trtquant.formats.layer import multiplier
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers import comfy_layout as layout

SOURCE = "comfyui"
WEIGHT_SCALE, INPUT_SCALE = ("weight_scale", "scale_weight"), ("input_scale", "scale_input")
"""ComfyUI's present and earlier names, which converters mix."""


class _Rotation(metadata.Closed):
    convrot: bool = False
    convrot_groupsize: int = 256


class _Marker(_Rotation):
    format: Literal["float8_e4m3fn", "float8_e5m2", "nvfp4", "mxfp8", "int8_tensorwise"]
    full_precision_matrix_mult: bool = False
    params: _Rotation | None = None
    # Some converters add these. The tensors and the module say the same.
    group_size: int | None = None
    per_row: bool = False
    orig_dtype: str | None = None
    orig_shape: list[int] | None = None


def reader(entry: Entry, description: Description) -> Reader | None:
    table = description.comfy_layers
    if entry.has("comfy_quant"):
        return _by_tensor
    if table is not None and entry.name in table.rows:
        return lambda entry: _read(entry, metadata.validated(_Marker, table.rows[entry.name], table.place))
    covering = [prefix for prefix in description.legacy_markers if entry.name.startswith(prefix)]
    if covering and entry.has("scale_weight", "scale_input") and entry.has_codes:
        is_full = description.legacy_markers[max(covering, key=len)] == 2
        return functools.partial(_legacy, full_precision=is_full)
    return None


def _by_tensor(entry: Entry) -> Stored:
    what = "its comfy_quant"
    return _read(
        entry, metadata.validated(_Marker, metadata.from_tensor(entry.take("comfy_quant"), what), what)
    )


def _legacy(entry: Entry, *, full_precision: bool) -> Stored:
    weight = layout.fp8(entry.take("weight"), entry.scalar("scale_weight"))
    return Stored(QuantizedLayer(entry.name, SOURCE, weight, _inputs(entry, weight.format, full_precision)))


def _read(entry: Entry, marker: _Marker) -> Stored:
    data, format = entry.take("weight"), marker.format
    scale = entry.spelled(*WEIGHT_SCALE)
    rotation = marker if marker.convrot or marker.params is None else marker.params
    block = {"nvfp4": NVFP4_BLOCK, "mxfp8": MX_BLOCK}.get(format)
    if (rotation.convrot and format != "int8_tensorwise") or (
        block and marker.group_size not in (None, block)
    ):
        raise InputError(
            f"its marker gives {format} a rotation or a group_size that it lacks. {SAME_CHECKPOINT}"
        )
    if block is not None and data.ndim != 2:
        raise InputError(
            f"its {format} weight is {assembly.dims(data.shape)}, and no matrix. {SAME_CHECKPOINT}"
        )
    if format == "nvfp4":
        scales = entry.take(scale), entry.scalar("weight_scale_2")
        weight = layout.nvfp4(data, *scales, entry.matrix_shape(data, 2))
    elif format == "mxfp8":
        weight = layout.mxfp8(data, entry.take(scale), entry.matrix_shape(data, 1))
    elif format == "int8_tensorwise":
        weight = layout.int8(data, entry.scales(scale), or_one=not (rotation.convrot or marker.per_row))
    else:
        codes = data.view(getattr(torch, format)) if data.dtype == torch.uint8 else data
        if codes.dtype != getattr(torch, format):
            raise InputError(f"its weight is {data.dtype}, but its marker says {format}. {SAME_CHECKPOINT}")
        weight = layout.fp8(codes, entry.scalar(scale))
    layer = QuantizedLayer(
        entry.name,
        SOURCE,
        weight,
        _inputs(entry, weight.format, marker.full_precision_matrix_mult),
        multiplier=multiplier(entry.optional("pre_quant_scale")),
    )
    return Stored(dataclasses.replace(layer, rotation=rotation.convrot_groupsize if rotation.convrot else 0))


def _inputs(entry: Entry, format: str, full_precision: bool) -> ActivationQuant | None:
    """With no scale, ComfyUI takes 1 for FP8, and finds one for NVFP4 at run time."""
    key = entry.spelled(*INPUT_SCALE)
    entry.unused.add(key)  # Unless it is taken below.
    if full_precision:
        return None
    if format in ("int8", "mxfp8"):  # These layouts find their own.
        return layout.INT8_INPUTS if format == "int8" else ActivationQuant(format)
    if entry.has(key):
        return entry.inputs(format, key)
    return ActivationQuant(format, None if format == "nvfp4" else 1.0)
