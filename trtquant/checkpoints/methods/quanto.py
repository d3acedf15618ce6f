"""Reads optimum-quanto's state dicts, with the same meaning that its ``requantize`` gives them."""

import functools
import math
from typing import Literal

import torch

from trtquant.checkpoints.layer_tensors import Loaded, Reader, SavedLayer
from trtquant.checkpoints.quantization_config import MAP_FILES, Table
from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.formats import QuantizedLayer, QuantizedWeight, constructors
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers import quanto

_EightBit = Literal["qint8", "qfloat8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"]
_ACTIVATION_SCALES = ("input_scale", "output_scale")
_NO_SHAPE = "The file does not give this weight's shape, so a build may choose another lowering."


class _Row(json_metadata.Closed):
    weights: Literal["none", "qint2", "qint4"] | _EightBit
    activations: Literal["none"] | _EightBit


def reader(saved: SavedLayer, table: Table | None) -> Reader | None:
    is_listed = table is not None and saved.name in table.rows
    return functools.partial(_read, table=table) if is_listed or saved.has(*quanto.KEYS) else None


def _read(saved: SavedLayer, *, table: Table | None) -> Loaded:
    if table is None:
        raise InputError(
            "it is a quanto layer, and only quanto's map says how it treats activations. Put "
            f"{MAP_FILES[0]} beside the file, or pass the map as config=."
        )
    if saved.name not in table.rows:
        raise InputError(f"it is a quanto layer that {table.place} does not list. Use this file's own map.")
    row = json_metadata.validated(_Row, table.rows[saved.name], table.place)
    inputs = output = None
    if row.activations != "none":
        format = quanto.activation_format(_dtype(row.activations))
        output = saved.activation(format, "output_scale")
        inputs = saved.activation(format) if "Linear" in saved.classes else None
    take_placeholders(saved)
    saved.unused |= set(_ACTIVATION_SCALES)
    if row.weights == "none":
        return Loaded(None, output)
    if saved.has("weight"):
        raise InputError("it was saved with float weights. Call optimum.quanto.freeze(model) before saving.")
    is_sub_byte = row.weights in ("qint2", "qint4")
    weight = _sub_byte(saved, row.weights) if is_sub_byte else _eight_bit(saved, row.weights, table.place)
    note = _NO_SHAPE if is_sub_byte and saved.shape is None else ""
    return Loaded(QuantizedLayer(saved.name, quanto.SOURCE, weight, inputs, note), output)


def take_placeholders(saved: SavedLayer) -> None:
    """Drops an ``input_scale`` or ``output_scale`` of 1, which quanto saves when it has no scale."""
    for suffix in filter(saved.has, _ACTIVATION_SCALES):
        if (saved.tensors[suffix].float() == 1).all():
            del saved.tensors[suffix]


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, {"qfloat8": "float8_e4m3fn"}.get(name, name[1:]))
    return dtype


def _eight_bit(saved: SavedLayer, kind: str, place: str) -> QuantizedWeight:
    codes = saved.take("weight._data")
    if codes.dtype != _dtype(kind):
        raise InputError(f"its codes are {codes.dtype}, but {place} says {kind}. {SAME_CHECKPOINT}")
    scales = constructors.per_row(saved.scales("weight._scale"), codes, or_one=saved.is_bare)
    return constructors.eight_bit(codes, scales)


def _sub_byte(saved: SavedLayer, kind: str) -> QuantizedWeight:
    """Reads 2- or 4-bit codes. The file has no shape for them, so with no module the rows are guessed."""
    bits = int(kind.removeprefix("qint"))
    scales, shifts = saved.scales("weight._scale"), saved.take("weight._shift")
    data = saved.take("weight._data._data")
    groups = scales.numel() if saved.shape is None else math.prod(saved.shape) // math.prod(data.shape[1:])
    codes = quanto.unpack_strips(data, bits, groups)
    rows = saved.tensors["bias"].numel() if saved.has("bias") else 2
    rows = rows if rows and len(codes) % rows == 0 else len(codes)
    return quanto.grouped(codes, bits, saved.shape or (rows, codes.numel() // rows), scales, shifts)
