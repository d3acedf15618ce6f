"""Private, apart from ``load``. Files and hub ids become modules that hold packed weights."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from trtquant import modules
from trtquant.checkpoints import huggingface, naming
from trtquant.checkpoints.cache import CacheScales
from trtquant.checkpoints.contents import Contents
from trtquant.checkpoints.description import Given
from trtquant.checkpoints.entry import keys_in
from trtquant.checkpoints.files import SKIMMED, open_checkpoint, skimmed
from trtquant.checkpoints.filling import Filling
from trtquant.checkpoints.naming import Split
from trtquant.checkpoints.skeleton import Skeleton
from trtquant.errors import InputError, about
from trtquant.paths import expanded
from trtquant.report import some


def load(
    source: str | os.PathLike[str],
    into: nn.Module | None = None,
    *,
    prefix: str | None = None,
    config: Given = None,
    split: Split | None = None,
    dtype: torch.dtype | None = None,
    trust: bool = False,
    _skim: bool = False,
) -> nn.Module:
    """A Hugging Face directory or id as a model, or any checkpoint into ``into``, which is returned.

    The weights stay packed and mapped from the files. After an error, ``into`` is as it was.
    """
    _check_arguments(source, into, prefix, config, split, dtype)
    path = expanded(source)
    is_remote = isinstance(source, str) and not os.path.lexists(path) and huggingface.is_hub_id(source)
    with torch.device("cpu"):  # The caller may be making modules on the meta device.
        checkpoint = open_checkpoint(huggingface.download(str(source)) if is_remote else path)
        checkpoint = skimmed(checkpoint) if _skim else checkpoint
        if into is not None:
            skeleton = Skeleton(into, dtype)
            with about(checkpoint.path):
                chosen = naming.prefix_of(skeleton.slots, keys_in(checkpoint), prefix, split or {})
            return _fill(
                into, skeleton, Contents.of(checkpoint, config, chosen, skeleton.layers), split, is_new=False
            )
        if not checkpoint.path.is_dir() or not (checkpoint.path / "config.json").is_file():
            raise InputError(
                f"{source} has weights, but no config.json to make a model from. Pass into=module."
            )
        contents = Contents.of(checkpoint, config, naming.dotted(prefix or ""))
        with about(source):
            location = str(source if is_remote else checkpoint.path)
            model = huggingface.empty_model(checkpoint.path, checkpoint, location, dtype, trust=trust)
        found, is_quanto = contents.description.config, contents.description.quanto_map is not None
        if (found or is_quanto) and config is None and not prefix and not split:
            vars(model)[modules.ORIGIN] = found.method if found else "quanto", str(checkpoint.path.absolute())
        return _fill(model, Skeleton(model, None), contents, split, is_new=True)


def _fill(
    model: nn.Module, skeleton: Skeleton, contents: Contents, split: Split | None, *, is_new: bool
) -> nn.Module:
    cache, rename = CacheScales(contents), huggingface.renaming(model)
    filling = Filling(contents, skeleton, split or {}, rename)
    edits = filling.edits(allows_extras=is_new)
    empty = [key for key, buffer in model.named_buffers() if buffer.is_meta and key not in skeleton.slots]
    computed = huggingface.computed_buffers(model, empty)
    if empty := [key for key in empty if key not in computed]:
        warnings.warn(
            f"{some(empty)} is on the meta device, and no checkpoint holds such a buffer. Compute it before "
            "the module is used.",
            stacklevel=3,
        )
    for edit in edits:
        edit()
    for key, buffer in computed.items():
        skeleton.owner(key)._buffers[key.rpartition(".")[2]] = buffer
    notes = (
        *filling.notes,
        *cache.apply(model, rename),
        *([SKIMMED] if contents.checkpoint.is_skimmed else []),
    )
    vars(model)[modules.NOTES] = tuple(dict.fromkeys(notes))
    return model


def _check_arguments(
    source: object, into: object, prefix: object, config: object, split: object, dtype: object
) -> None:
    is_split = isinstance(split, Mapping) and all(
        isinstance(parts, list | tuple) and parts and all(isinstance(name, str) for name in (fused, *parts))
        for fused, parts in split.items()
    )
    for is_right, message in (
        (
            isinstance(source, str | os.PathLike) and str(source) and "\0" not in str(source),
            "source must be a path or a Hugging Face id",
        ),
        (into is None or isinstance(into, nn.Module), "into must be a torch.nn.Module"),
        (prefix is None or isinstance(prefix, str), "prefix must be text"),
        (
            config is None or isinstance(config, str | Path | Mapping),
            "config must be a dict or a JSON file's path",
        ),
        (split is None or is_split, 'split must be like {"qkv": ["q", "k", "v"]}'),
        (
            dtype in (None, torch.float16, torch.bfloat16, torch.float32),
            "dtype must be torch.float16, bfloat16 or float32",
        ),
    ):
        if not is_right:
            raise InputError(f"in trtquant.load, {message}.")
