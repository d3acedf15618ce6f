"""Private, apart from ``load``. Files and hub ids become modules that hold packed weights."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from trtquant import modules
from trtquant.checkpoints import huggingface
from trtquant.checkpoints.cache import CacheScales
from trtquant.checkpoints.contents import Contents
from trtquant.checkpoints.description import Given
from trtquant.checkpoints.files import open_checkpoint
from trtquant.checkpoints.filling import Filling, Options
from trtquant.checkpoints.naming import Split
from trtquant.errors import InputError, about


def load(
    source: str | os.PathLike[str],
    into: nn.Module | None = None,
    *,
    prefix: str | None = None,
    config: Given = None,
    split: Split | None = None,
    dtype: torch.dtype | None = None,
    trust: bool = False,
) -> nn.Module:
    """A Hugging Face directory or id as a model, or any checkpoint into ``into``, which is returned.

    The weights stay packed and mapped from the files. After an error, ``into`` is as it was.
    """
    _check_arguments(source, into, prefix, config, split, dtype)
    path = Path(source).expanduser()
    is_remote = isinstance(source, str) and not os.path.lexists(path) and huggingface.is_hub_id(source)
    checkpoint = open_checkpoint(huggingface.download(str(source)) if is_remote else path)
    contents = Contents.of(checkpoint, config)
    model = into
    if model is None:
        if not checkpoint.path.is_dir() or not (checkpoint.path / "config.json").is_file():
            raise InputError(
                f"{source} has weights, but no config.json to make a model from. Pass into=module."
            )
        with about(source):
            location = str(source if is_remote else checkpoint.path)
            model = huggingface.empty_model(checkpoint.path, checkpoint, location, dtype, trust=trust)
        prefix, dtype = prefix or "", None
    cache, rename = CacheScales(contents), huggingface.renaming(model)
    filling = Filling(
        contents, model, Options(prefix, split or {}, dtype, rename, allows_extras=into is None)
    )
    filling.check()
    filling.apply()
    vars(model)[modules.NOTES] = tuple(dict.fromkeys((*filling.notes, *cache.apply(model, rename))))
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
