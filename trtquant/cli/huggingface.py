"""Hugging Face models, through transformers."""

import functools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trtquant import checkpoints
from trtquant.checkpoints import diffusers, empty_model, huggingface, leftovers
from trtquant.checkpoints.contents import Contents
from trtquant.checkpoints.description import MAP_FILES, config_in
from trtquant.checkpoints.entry import SCALE_KEYS
from trtquant.cli.job import Job
from trtquant.errors import InputError, about, blaming_input, require
from trtquant.families.causal import position_limit
from trtquant.paths import expanded
from trtquant.report import some
from trtquant.tensor_files import open_checkpoint

_WINDOW = 512
_NEEDS_TRUST = "Check the name or the files. Pickled weights and remote code need --trust."


def load_model(job: Job, dtype: torch.dtype | None) -> nn.Module:
    """A quantized checkpoint is never left to transformers, which may drop its scales with no error."""
    directory = job.path if job.path.is_dir() else huggingface.download(job.source, weights=False)
    directory = diffusers.model_directory(directory)
    load = functools.partial(checkpoints.load, ignore=job.ignore or ())
    if job.weights is not None:
        checkpoint = open_checkpoint(expanded(job.weights))
        with about(job.source):
            model = empty_model(directory, checkpoint, _location(job), dtype, trust=job.trust)
        return load(job.weights, into=model, prefix=job.prefix, _skim=job.needs_no_codes)
    if diffusers.is_theirs(directory):
        return load(_location(job), dtype=dtype, _skim=job.needs_no_codes and job.quantize is None)
    if config_in(directory) or any((directory / name).is_file() for name in MAP_FILES):
        if job.quantize is not None:
            raise InputError(f"{job.source}: it is quantized already. Leave out --quantize.")
        return load(_location(job), dtype=dtype, trust=job.trust, _skim=job.needs_no_codes)
    if job.path.is_dir() and any(directory.glob("*.safetensors")) and _has_quantized_layers(directory):
        return load(directory, dtype=dtype, trust=job.trust, _skim=job.needs_no_codes)
    with about(job.source):
        return _float_model(job, directory, dtype)


def _has_quantized_layers(directory: Path) -> bool:
    """Its files may have markers of their own."""
    return bool(Contents.of(open_checkpoint(directory), None).readers)


def _float_model(job: Job, directory: Path, dtype: torch.dtype | None) -> nn.Module:
    config = huggingface.configuration(directory, _location(job), trust=job.trust)
    with blaming_input("transformers cannot load it", _NEEDS_TRUST):
        model, loading = huggingface.model_class(config).from_pretrained(
            _location(job),
            config=config,
            dtype=dtype or "auto",
            trust_remote_code=job.trust,
            use_safetensors=None if job.trust else True,
            output_loading_info=True,
        )
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"its files lack {some(missing)}, which would be random. Use a complete checkpoint.")
    extras = list(_leftovers(model, directory, loading["unexpected_keys"]))
    try:
        checkpoints.leave_notes(model, leftovers.notes_on(extras, model, job.ignore or ()))
    except InputError as error:
        if scales := [left.key for left in extras if left.key.endswith(SCALE_KEYS)]:
            raise InputError(
                f"it has scales, such as {scales[0]}, but no quantization_config. Restore that."
            ) from error
        raise
    module: nn.Module = model.eval()
    return module


def _leftovers(
    model: nn.Module, directory: Path, unexpected: Collection[str]
) -> Iterator[leftovers.Leftover]:
    """transformers gives only their names, which are no longer the file's. A pickle's values stay unread."""
    has_values = unexpected and any(directory.glob("model*.safetensors"))
    tensors, rename = open_checkpoint(directory).tensors if has_values else {}, huggingface.renaming(model)
    in_file = {rename(key): key for key in tensors}
    for place in sorted(map(rename, unexpected)):
        key = in_file.get(place, place)
        yield leftovers.Leftover(key, place, tensors.get(key))


def takes_text(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def token_windows(job: Job, model: Any) -> list[Tensor]:
    """The calibration text, cut into rows that the model can take."""
    transformers = require("transformers", "A Hugging Face model", "huggingface")
    with blaming_input("transformers cannot load the tokenizer, which calibration needs", "Add its files."):
        tokenizer = transformers.AutoTokenizer.from_pretrained(_location(job), trust_remote_code=job.trust)
        tokens = tokenizer(job.calibration_text, add_special_tokens=False)["input_ids"]
    if not set(tokens) - set(tokenizer.all_special_ids):
        raise InputError(
            f"{job.source}: its tokenizer makes no tokens of the calibration text. Add its files."
        )
    # A model's largest activations are often at its first token, so one more row starts with that token.
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    length = min(_WINDOW, position_limit(model.config) or _WINDOW) - 2
    rows = [tokens[i : i + length] for i in range(0, len(tokens), length)]
    return [torch.tensor([row]) for row in (*rows, start + rows[0])]


def _location(job: Job) -> str:
    return str(job.path) if job.path.is_dir() else job.source
