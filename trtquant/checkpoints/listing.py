"""What a checkpoint holds, with no module to put it in."""

import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import nn

from trtquant.checkpoints import leftovers
from trtquant.checkpoints.cache import CacheScales
from trtquant.checkpoints.contents import Contents, naming_file_and_layer
from trtquant.checkpoints.entry import INPUT_SCALE_KEYS, WEIGHT_SCALE_KEYS
from trtquant.checkpoints.leftovers import Leftover
from trtquant.converters.lowerings import BY_NAME, LOWERINGS
from trtquant.errors import InputError, about
from trtquant.options import Prefer
from trtquant.planning import plan
from trtquant.report import Report, some
from trtquant.resources import Needs
from trtquant.target import Target
from trtquant.tensor_files import SKIMMED, open_checkpoint, skimmed

_NO_MODULE = "With no module, each matrix is taken for a linear layer's weight, in its stored size."


def report_of(
    path: Path,
    target: Target,
    dtype: torch.dtype | None,
    prefer: Prefer = "size",
    ignore: Collection[str] = (),
) -> Report:
    contents = Contents.of(skimmed(open_checkpoint(path)), None)
    CacheScales(contents)
    floats = [
        t for t in contents.checkpoint.tensors.values() if t.is_floating_point() and t.element_size() == 2
    ]
    dtype = dtype or (max(floats, key=torch.numel).dtype if floats else torch.float16)
    rows, dense, copies = [], [], 0
    for name, entry in contents.entries.items():
        if name not in contents.readers:
            dense += [name or "model"] if any(tensor.ndim > 1 for tensor in entry.tensors.values()) else []
            continue
        with naming_file_and_layer(entry):
            layer = contents.read(entry).layer
            if layer is None:
                continue
            is_matrix = len(layer.weight.shape) == 2
            layer = dataclasses.replace(
                layer, name=name or "model", activation=layer.activation if is_matrix else None
            )
            rows.append(plan(layer, target, "linear" if is_matrix else "other", dtype, LOWERINGS, prefer)[1])
            copies += BY_NAME[rows[-1].lowering].copied_bytes(layer.weight, rows[-1].nbytes)
    with about(path):
        left_out = leftovers.notes_on(_leftovers(contents), nn.Module(), ignore)
    if not rows:
        raise InputError(f"{path} has no quantized layer that trtquant reads. Give a quantized checkpoint.")
    notes = [f"{some(dense)}: not quantized in the source, and left so."] if dense else []
    notes += [SKIMMED] if contents.checkpoint.is_skimmed else []
    rest = sum(tensor.nbytes for entry in contents.entries.values() for tensor in entry.tensors.values())
    needs = Needs(sum(row.nbytes for row in rows) + rest, copies, len(rows))
    return needs.stated_in(Report(str(target), tuple(rows), notes=(*notes, *left_out, _NO_MODULE)))


def _leftovers(contents: Contents) -> Iterator[Leftover]:
    """With no module, these are what a quantized layer has left, and a dense layer's scales."""
    for name, entry in contents.entries.items():
        is_quantized = name in contents.readers
        for suffix, tensor in entry.tensors.items():
            is_scale = bool(name) and suffix in (*WEIGHT_SCALE_KEYS, *INPUT_SCALE_KEYS)
            if is_scale or (is_quantized and suffix not in ("weight", "bias")):
                key = entry.key(suffix)
                yield Leftover(key, key, tensor, is_quantized, suffix in entry.unused, has_layer=True)
