"""optimum-quanto's state dicts, read as its ``requantize`` reads them."""

import functools
import math
from typing import Literal

import torch

from trtquant import metadata
from trtquant.checkpoints.description import MAP_FILES, Table
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.errors import InputError
from trtquant.formats import QuantizedLayer, QuantizedWeight, assembly
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers import quanto

_EightBit = Literal["qint8", "qfloat8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"]
_ACTIVATION_SCALES = ("input_scale", "output_scale")
_NO_SHAPE = "The file does not give this weight's shape, so its lowering is a forecast."


class _Row(metadata.Closed):
    weights: Literal["none", "qint2", "qint4"] | _EightBit
    activations: Literal["none"] | _EightBit


def reader(entry: Entry, table: Table | None) -> Reader | None:
    is_listed = table is not None and entry.name in table.rows
    return functools.partial(_read, table=table) if is_listed or entry.has(*quanto.KEYS) else None


def _read(entry: Entry, *, table: Table | None) -> Stored:
    if table is None:
        raise InputError(
            "it is a quanto layer, and only quanto's map says how it treats activations. Put "
            f"{MAP_FILES[0]} beside the file, or pass the map as config=."
        )
    if entry.name not in table.rows:
        raise InputError(f"it is a quanto layer that {table.place} does not list. Use this file's own map.")
    row = metadata.validated(_Row, table.rows[entry.name], table.place)
    inputs = output = None
    if row.activations != "none":
        format = quanto.activation_format(_dtype(row.activations))
        output = entry.inputs(format, "output_scale")
        inputs = entry.inputs(format) if "Linear" in entry.classes else None
    take_placeholders(entry)
    entry.unused |= set(_ACTIVATION_SCALES)
    if row.weights == "none":
        return Stored(None, output)
    if entry.has("weight"):
        raise InputError("it was saved with float weights. Call optimum.quanto.freeze(model) before saving.")
    is_narrow = row.weights in ("qint2", "qint4")
    weight = (
        _narrow(entry, int(row.weights[-1])) if is_narrow else _eight_bit(entry, row.weights, table.place)
    )
    note = _NO_SHAPE if is_narrow and entry.shape is None else ""
    return Stored(QuantizedLayer(entry.name, quanto.SOURCE, weight, inputs, note), output)


def take_placeholders(entry: Entry) -> None:
    """Each of quanto's layers saves these two scales, as 1 if it has none."""
    for suffix in filter(entry.has, _ACTIVATION_SCALES):
        if (entry.tensors[suffix].float() == 1).all():
            del entry.tensors[suffix]


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, {"qfloat8": "float8_e4m3fn"}.get(name, name[1:]))
    return dtype


def _eight_bit(entry: Entry, kind: str, place: str) -> QuantizedWeight:
    codes = entry.take("weight._data")
    if codes.dtype != _dtype(kind):
        raise InputError(f"its codes are {codes.dtype}, but {place} says {kind}. {SAME_CHECKPOINT}")
    return assembly.eight_bit(
        codes, assembly.per_row(entry.scales("weight._scale"), codes, or_one=entry.is_tensor)
    )


def _narrow(entry: Entry, bits: int) -> QuantizedWeight:
    scales, shifts = entry.scales("weight._scale"), entry.take("weight._shift")
    data = entry.take("weight._data._data")
    groups = scales.numel() if entry.shape is None else math.prod(entry.shape) // math.prod(data.shape[1:])
    codes = quanto.unpack_strips(data, bits, groups)
    rows = entry.tensors["bias"].numel() if entry.has("bias") else 2
    rows = rows if rows and len(codes) % rows == 0 else len(codes)
    return quanto.grouped(codes, bits, entry.shape or (rows, codes.numel() // rows), scales, shifts)
