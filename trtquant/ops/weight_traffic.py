"""Counts, for the report, the bytes of a weight that a forward pass reads and writes.

It also adds and removes the note that advises ``requantize`` for a layer that is not fused.
"""

import dataclasses
from collections.abc import Iterable, Sequence

from trtquant.core.wording import spelled
from trtquant.manifest.report import LayerReport
from trtquant.ops import added_inputs

_MOVES_MORE = "The weight is dequantized on every run, which moves more bytes than fp16 would."
_ADVICE = f"To fuse it, set {spelled('requantize')} to int8, which rounds the weight again."
_FUSED_SIDE = 8
"""Every target fuses an INT8 matrix whose sides are multiples of this. Some do not fuse other sizes."""


def decoded_each_run(row: LayerReport, dense_bytes: int) -> LayerReport:
    """Adds the traffic of an unfused layer: one kernel writes the dense weight, and the next one reads it."""
    assert row.bytes_read is not None
    assert row.fp16_bytes is not None
    read = row.bytes_read + dense_bytes
    note = f"{row.note} {_MOVES_MORE}".strip() if read + dense_bytes > row.fp16_bytes else row.note
    return dataclasses.replace(row, bytes_read=read, bytes_written=dense_bytes, note=note)


def read_once(row: LayerReport, nbytes: int | None) -> LayerReport:
    """Corrects the row of a layer that turned out to have no separate dequantize kernel in the built plan."""
    note = added_inputs.without_advice(without_advice(row)).note.replace(_MOVES_MORE, "").strip()
    return dataclasses.replace(row, bytes_read=nbytes, bytes_written=0, note=note)


def with_advice(row: LayerReport, shape: Sequence[int]) -> LayerReport:
    """Advises ``requantize`` if it would help. Only call this for a linear layer, as it changes no other."""
    helps = _MOVES_MORE in row.note and not row.requantized_from and not any(n % _FUSED_SIDE for n in shape)
    return dataclasses.replace(row, note=f"{row.note} {_ADVICE}") if helps else row


def without_advice(row: LayerReport) -> LayerReport:
    return dataclasses.replace(row, note=row.note.replace(f" {_ADVICE}", ""))


def advised_as_called(rows: Iterable[LayerReport], forecast: Iterable[LayerReport]) -> list[LayerReport]:
    """Removes the advice to requantize where the exported graph shows that it would not help.

    ``requantize`` acts on modules, so it only affects the layers in ``forecast``, the report made before
    export. A layer that is called several times also loses the advice, because the builder may dequantize its
    weight once for all the calls.
    """
    names = {name for row in forecast if _ADVICE in row.note for name in (row.name, f"{row.name}.weight")}
    return [
        row if row.name in names and row.fp16_bytes == 2 * row.weights else without_advice(row)
        for row in rows
    ]
