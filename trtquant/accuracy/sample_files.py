"""Reads the user's real inputs from a safetensors or an npz file. Nothing is unpickled."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trtquant.core.errors import InputError, about, blaming_input
from trtquant.core.paths import expanded
from trtquant.core.tensor_files import open_checkpoint

SIZE_LIMIT, ARRAY_LIMIT = 2 << 30, 10_000
_SAVE = "Save the inputs with safetensors or numpy.savez, as arrays of numbers."
_NUMBERED = (r"(?P<number>\d{1,9})[./](?P<name>.+)", r"(?P<name>.+)[./](?P<number>\d{1,9})")


def read(filename: str | os.PathLike[str]) -> list[dict[str, Tensor]]:
    """Returns the file's samples, each as a dict of tensors by name.

    Numbered keys, such as ``0.pixel_values`` or ``pixel_values/0``, give one sample for each number.
    """
    with about(path := expanded(filename)):
        try:
            with path.open("rb") as file:
                start, size = file.read(10), file.seek(0, 2)
        except OSError as error:
            raise InputError(f"it cannot be read ({error.strerror}). Check the path.") from error
        _refuse_past_limits(size, 0)
        is_safetensors = start[8:9] == b"{"
        if not is_safetensors and not start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            raise InputError(f"it is neither a safetensors nor an npz file. {_SAVE}")
        tensors = None if is_safetensors else _npz(path)
    tensors = open_checkpoint(path).tensors if tensors is None else tensors
    with about(path):
        _refuse_past_limits(0, len(tensors))
        if not tensors:
            raise InputError(f"it holds no tensor. {_SAVE}")
    for pattern in _NUMBERED:
        matches = [match for key in tensors if (match := re.fullmatch(pattern, key))]
        if len({(int(match["number"]), match["name"]) for match in matches}) == len(tensors):
            groups: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for match in matches:
                groups[int(match["number"])][match["name"]] = tensors[match.string]
            return [groups[number] for number in sorted(groups)]
    return [dict(tensors)]


def is_unnamed(sample: Mapping[str, Tensor]) -> bool:
    """Whether the keys are arr_0, arr_1 and so on, as NumPy calls arrays that are saved without names."""
    return all(key == f"arr_{i}" for i, key in enumerate(sample))


def renamed(
    sample: Mapping[str, Tensor], inputs: Iterable[str], aliases: Mapping[str, str]
) -> dict[str, Tensor]:
    """Replaces each key by the input that it means: arr_N is input number N, and ``aliases`` has the rest.

    Any other key is kept, so that the caller can refuse it.
    """
    names = {f"arr_{i}": name for i, name in enumerate(inputs)} | dict(aliases)
    return {names.get(key, key): tensor for key, tensor in sample.items()}


def _npz(path: Path) -> dict[str, Tensor]:
    tensors = {}
    with blaming_input("NumPy cannot read it", _SAVE), np.load(path, allow_pickle=False) as archive:
        members = archive.zip.infolist()
        _refuse_past_limits(sum(member.file_size for member in members), len(members))
        for name in (name for name in archive if not name.startswith("__MACOSX/") and not name.endswith("/")):
            try:
                array = archive[name]
            except MemoryError as error:  # The file is within the limit, so the array's header is wrong.
                raise InputError(f"the array {name} is cut short. {_SAVE}") from error
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
                raise InputError(f"{name} is not a numeric array. torch.save writes such files. {_SAVE}")
            native = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
            tensors[name] = torch.from_numpy(native)
    return tensors


def _refuse_past_limits(size: int, count: int) -> None:
    if size > SIZE_LIMIT or count > ARRAY_LIMIT:
        raise InputError(
            f"it is over the limit of {SIZE_LIMIT >> 30} GiB or {ARRAY_LIMIT} tensors. Save fewer samples."
        )
