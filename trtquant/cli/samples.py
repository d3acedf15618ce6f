"""Inputs for ``trtquant check``, which needs values where a build needs only shapes."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from trtquant.accuracy import sample_files
from trtquant.accuracy.samples import resized
from trtquant.cli import huggingface
from trtquant.cli.examples import Filler
from trtquant.cli.input_spec import Axis, InputSpec
from trtquant.cli.job import Job
from trtquant.cli.sources import Source
from trtquant.engine.engine import Engine
from trtquant.errors import InputError
from trtquant.signature import dtype_name

progress = logging.getLogger("trtquant.progress")
Samples = Sequence[Mapping[str, Tensor]]


def read(job: Job) -> Samples | None:
    return None if job.samples is None else sample_files.read(Path(job.samples).expanduser())


def implied_specs(source: Source, engine: Engine | None, given: Samples | None) -> list[InputSpec]:
    """With no ``--input``, a model that brings no inputs takes the engine's, or else the samples'."""
    if source.args or source.kwargs:
        return []
    if engine is not None:
        return [
            InputSpec(b.name, tuple(map(_axis, b.min_shape, b.opt_shape, b.max_shape)), b.dtype)
            for b in engine._manifest.signature.inputs
        ]
    if given is None or (source.default_input and len(given[0]) == 1):
        return []
    specs = []
    for name, first in given[0].items():
        shapes = [sample[name].shape for sample in given if name in sample]
        if any(len(shape) != first.ndim for shape in shapes):
            raise InputError(f"in the samples, {name} has several ranks. Give its shape with --input.")
        axes = tuple(_axis(min(sizes), sizes[0], max(sizes)) for sizes in zip(*shapes, strict=True))
        is_plain = first.is_floating_point() or name.endswith(("_ids", "_mask"))
        specs.append(
            InputSpec(
                None if name.startswith("arr_") else name, axes, None if is_plain else dtype_name(first.dtype)
            )
        )
    return specs


def filler(job: Job, source: Source) -> Filler:
    generator = torch.Generator().manual_seed(0)

    def fill(name: str, ones: Tensor, old: object) -> Tensor:
        if isinstance(old, Tensor) and old.ndim == ones.ndim and old.numel():
            return resized(old, ones.shape).to(ones)
        if "mask" in name or ones.dtype == torch.bool:
            return ones
        if ones.is_floating_point():
            return torch.randn(ones.shape, generator=generator).to(ones)
        if name.endswith("position_ids"):
            return torch.arange(ones.shape[-1]).expand(ones.shape).to(ones).contiguous()
        if name.endswith("input_ids") and (tokens := _text(job, source)) is not None:
            return resized(tokens, [ones.numel()]).view(ones.shape).to(ones)
        assert isinstance(source.model, nn.Module)
        tables = [m.num_embeddings for m in source.model.modules() if isinstance(m, nn.Embedding)]
        return torch.randint(min(tables, default=2), ones.shape, generator=generator).to(ones)

    return fill


def _text(job: Job, source: Source) -> Tensor | None:
    if job.kind != "huggingface":
        return None
    try:
        return torch.cat(huggingface.token_windows(job, source.model)[:-1], 1)[0]
    except InputError:
        progress.info("The model has no tokenizer, so its tokens are random")
        return None


def _axis(low: int, usual: int, high: int) -> Axis:
    """Export takes an example size of 1 for a fixed one."""
    return Axis(low, max(usual, 2) if low < high else usual, high)
