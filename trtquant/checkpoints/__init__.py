"""Private, apart from ``load``. Files and hub ids become modules that hold packed weights."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from trtquant import families, modules
from trtquant.checkpoints import diffusers, huggingface, leftovers, naming
from trtquant.checkpoints.cache import CacheScales
from trtquant.checkpoints.contents import Contents
from trtquant.checkpoints.description import Given
from trtquant.checkpoints.entry import keys_in
from trtquant.checkpoints.filling import Filling
from trtquant.checkpoints.naming import Names, Split
from trtquant.checkpoints.original_keys import Original
from trtquant.checkpoints.skeleton import Skeleton
from trtquant.errors import InputError, about
from trtquant.families.diffusion import Denoiser
from trtquant.logs import progress
from trtquant.paths import expanded
from trtquant.report import printable, some
from trtquant.tensor_files import SKIMMED, Checkpoint, open_checkpoint, skimmed


def load(
    source: str | os.PathLike[str],
    into: nn.Module | None = None,
    *,
    prefix: str | None = None,
    config: Given = None,
    split: Split | None = None,
    dtype: torch.dtype | None = None,
    ignore: str | Sequence[str] = (),
    trust: bool = False,
    _skim: bool = False,
) -> nn.Module:
    """A directory, an id or a diffusion model's one file as a model, or any checkpoint into ``into``.

    The weights stay packed and mapped from the files. After an error, ``into`` is as it was.
    """
    _check_arguments(source, into, prefix, config, split, dtype, ignore)
    ignore = [ignore] if isinstance(ignore, str) else ignore
    path = expanded(source)
    is_remote = isinstance(source, str) and not os.path.lexists(path) and huggingface.is_hub_id(source)
    with torch.device("cpu"):  # The caller may be making modules on the meta device.
        path = diffusers.model_directory(huggingface.download(str(source)) if is_remote else path)
        checkpoint = skimmed(open_checkpoint(path)) if _skim else open_checkpoint(path)
        if into is not None:
            return _into(into, checkpoint, prefix, config, split or {}, dtype, ignore)
        if not (checkpoint.path / "config.json").is_file():
            if (original := Original.of(checkpoint, prefix)) is None:
                raise InputError(
                    f"{source} has weights but no model: there is no config.json, and they are not FLUX's, "
                    "Wan's or a UNet's in the original names. Pass into=module, or on the command line "
                    "give the model as SOURCE and this file with --weights."
                )
            model = original.empty_model(config, dtype)
            return _into(model, checkpoint, prefix, config, split or {}, None, ignore)
        contents = Contents.of(checkpoint, config, naming.dotted(prefix or ""))
        with about(source):
            location = str(source if is_remote else checkpoint.path)
            model = empty_model(checkpoint.path, checkpoint, location, dtype, trust=trust)
        found, is_quanto = contents.description.config, contents.description.quanto_map is not None
        if (found or is_quanto) and config is None and not prefix and not split:
            vars(model)[modules.ORIGIN] = found.method if found else "quanto", str(checkpoint.path.absolute())
        names = Names(huggingface.renaming(model), split or {})
        return _fill(model, Skeleton(model, None), contents, names, ignore)


def empty_model(
    directory: Path, checkpoint: Checkpoint, location: str, dtype: torch.dtype | None, *, trust: bool
) -> nn.Module:
    """Of a config.json from either library."""
    if diffusers.is_theirs(directory):
        return diffusers.empty_model(directory, checkpoint, dtype)
    return huggingface.empty_model(directory, checkpoint, location, dtype, trust=trust)


def _into(
    model: nn.Module,
    checkpoint: Checkpoint,
    prefix: str | None,
    config: Given,
    split: Split,
    dtype: torch.dtype | None,
    ignore: Sequence[str],
) -> nn.Module:
    skeleton = Skeleton(model, dtype)
    original = Original.of(checkpoint, prefix) if isinstance(families.of(model), Denoiser) else None
    if original is not None and original.family.matches(model) and not split:
        chosen, names = original.prefix, original.names(model)
    else:
        with about(checkpoint.path):
            chosen = naming.prefix_of(skeleton.slots, keys_in(checkpoint), prefix, split)
        names = Names(huggingface.renaming(model), split)
    contents = Contents.of(checkpoint, config, chosen, skeleton.layers)
    return _fill(model, skeleton, contents, names, ignore)


def _fill(
    model: nn.Module, skeleton: Skeleton, contents: Contents, names: Names, ignore: Sequence[str]
) -> nn.Module:
    empty = [key for key, buffer in model.named_buffers() if buffer.is_meta and key not in skeleton.slots]
    computed = huggingface.computed_buffers(model, empty)
    for key in empty:  # The file's copy is the only value that such a buffer can get.
        if key not in computed and contents.prefix + key in contents.checkpoint.tensors:
            skeleton.slots[key] = model.get_buffer(key)
    cache, filling = CacheScales(contents), Filling(contents, skeleton, names)
    edits = filling.edits(ignore)
    if empty := [key for key in empty if key not in computed and key not in skeleton.slots]:
        warnings.warn(
            f"{some(empty)} is on the meta device, and no checkpoint holds such a buffer. Compute it before "
            "the module is used.",
            stacklevel=3,
        )
    for edit in edits:
        edit()
    for key, buffer in computed.items():
        skeleton.owner(key)._buffers[key.rpartition(".")[2]] = buffer
    left_out = [*filling.left_out, *cache.apply(model, names.rename)]
    if contents.outside:
        reason = f"outside the prefix {contents.prefix[:-1]}" if contents.prefix else "another model's"
        left_out.append(leftovers.note(contents.outside, reason))
    leave_notes(model, left_out, [*filling.notes, *([SKIMMED] if contents.checkpoint.is_skimmed else [])])
    return model


def leave_notes(model: nn.Module, left_out: Sequence[str], others: Iterable[str] = ()) -> None:
    """All go into the report. Those on what is left out are logged too, since not every call gives one."""
    for note in left_out:
        progress.warning(printable(note))
    notes, family = tuple(dict.fromkeys([*left_out, *others])), families.of(model)
    for module in (model, family.part(model) if family else model):  # Such a part is built on its own.
        vars(module)[modules.NOTES] = notes


def _check_arguments(
    source: object, into: object, prefix: object, config: object, split: object, dtype: object, ignore: object
) -> None:
    patterns = [ignore] if isinstance(ignore, str) else ignore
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
            isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns),
            'ignore must be patterns of keys, like ["value_head"]',
        ),
        (
            dtype in (None, torch.float16, torch.bfloat16, torch.float32),
            "dtype must be torch.float16, bfloat16 or float32",
        ),
    ):
        if not is_right:
            raise InputError(f"in trtquant.load, {message}.")
