"""The samples that a check runs: the user's own, and resized copies at the ends of each dynamic range."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trtquant.accuracy.sample_files import is_unnamed, renamed
from trtquant.core.errors import InputError, about
from trtquant.core.wording import dims
from trtquant.manifest.shape_guards import holds
from trtquant.manifest.signature import Binding, Signature, dtype_name, flatten_arguments

SAMPLE_LIMIT = 1000
ELEMENT_LIMIT, AXIS_LIMIT = 1 << 28, 4096
"""Bounds on the largest made-up sample: the elements in all inputs and outputs, and one dynamic axis."""


@dataclass(frozen=True)
class Sample:
    """The arguments of one call of the model."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_made_up: bool = False
    """Whether the check made this sample itself, by resizing the first of the user's."""

    @property
    def group(self) -> str:
        """The errors of samples in one group are summed. All of the user's samples form one group."""
        return self.name if self.is_made_up else ""

    def copied(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A copy of the arguments, since a model may write into its inputs."""
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), (self.args, self.kwargs))
        return args, kwargs


def refusal(signature: Signature, sample: Sample) -> str:
    """Why an engine does not accept this sample, or an empty string if it does."""
    try:
        signature.bind(sample.args, sample.kwargs)
    except InputError as error:
        return str(error)
    return ""


class SampleMaker:
    """Turns tensors that are named after the engine's inputs into calls with the example's structure."""

    def __init__(self, example: Sample, signature: Signature) -> None:
        self.example, self.signature = example, signature
        self.leaves = flatten_arguments(signature.parameters, example.args, example.kwargs)
        self.notes: list[str] = []

    def all(self, given: Sequence[Mapping[str, Tensor]] | None) -> list[Sample]:
        """The given samples or else the example, followed by the usual, smallest and largest shapes."""
        inputs = self.signature.arguments
        sets = [self._of_example()] if given is None else self._sets(given)
        names = ["usual"] if given is None else [f"sample {i}" for i in range(len(sets))]
        samples = [self._call(name, tensors) for name, tensors in zip(names, sets, strict=True)]
        seen = [[list(tensors[b.name].shape) for b in inputs] for tensors in sets]
        usual = [b.opt_shape for b in inputs]
        if given is None and seen != [usual]:
            samples = [self._call("example", sets[0])]
        for name, shapes in (("usual", usual), ("smallest", [b.min_shape for b in inputs]), self._largest()):
            shapes = self._within_guards(shapes, seen[0])
            if shapes not in seen and all(tensor.numel() for tensor in sets[0].values()):
                seen.append(shapes)
                tensors = {b.name: resized(sets[0][b.name], s) for b, s in zip(inputs, shapes, strict=True)}
                samples.append(self._call(name, tensors, is_made_up=True))
        return samples

    def _of_example(self) -> dict[str, Tensor]:
        return self.signature.bind(self.example.args, self.example.kwargs)

    def _sets(self, given: Sequence[Mapping[str, Tensor]]) -> list[dict[str, Tensor]]:
        sets = [tensors for group in self._regrouped(given) for tensors in self._split(group)]
        if not 0 < len(sets) <= SAMPLE_LIMIT:
            raise InputError(f"there are {len(sets)} samples. Give from 1 to {SAMPLE_LIMIT}.")
        return sets

    def _within_guards(self, shapes: list[list[int]], accepted: list[list[int]]) -> list[list[int]]:
        """Moves each size towards the ``accepted`` shapes until the exported model's shape guards hold."""
        names = [binding.name for binding in self.signature.arguments]
        while shapes != accepted and not all(
            holds(guard, dict(zip(names, shapes, strict=True))) for guard in self.signature.guards
        ):
            shapes = [
                [size + (size < goal) - (size > goal) for size, goal in zip(*pair, strict=True)]
                for pair in zip(shapes, accepted, strict=True)
            ]
        return shapes

    def _largest(self) -> tuple[str, list[list[int]]]:
        """A name for the largest shapes that are within the limits, and those shapes.

        All dynamic axes grow by the same number of steps, which keeps relations such as ``n`` and ``n + 1``.
        """
        inputs, outputs = self.signature.arguments, self.signature.outputs
        for steps in (2**31, *(2**power for power in range(12, -1, -1)), 0):
            shapes = [_grown(binding, steps) for binding in inputs]
            count = sum(map(math.prod, (*shapes, *(_grown(binding, steps) for binding in outputs))))
            axes = zip(chain(*shapes), chain(*(binding.opt_shape for binding in inputs)), strict=True)
            if count <= ELEMENT_LIMIT and all(size <= max(AXIS_LIMIT, usual) for size, usual in axes):
                break
        if shapes == [binding.max_shape for binding in inputs]:
            return "largest", shapes
        tried = ", ".join(dims(shape) for shape in shapes)
        self.notes.append(
            f"The largest shape is over the limit of {AXIS_LIMIT} along an axis or {ELEMENT_LIMIT} elements, "
            f"so the check stopped at {tried}. Give a sample of that shape to try it."
        )
        return "large", shapes

    def _call(self, name: str, tensors: Mapping[str, Tensor], *, is_made_up: bool = False) -> Sample:
        paths, call = self.signature.paths, (self.example.args, self.example.kwargs)
        leaves = [tensors[paths[p]].to(old.device) if p in paths else old for p, old in self.leaves.items()]
        args, kwargs = pytree.tree_unflatten(leaves, pytree.tree_structure(call))
        return Sample(name, args, kwargs, is_made_up)

    def _regrouped(self, given: Sequence[Mapping[str, Tensor]]) -> Sequence[Mapping[str, Tensor]]:
        """For a model with one input, treats each unnamed array of an npz file as a separate sample."""
        if len(self.signature.arguments) > 1 or len(given) != 1 or not isinstance(given[0], Mapping):
            return given
        return [{key: tensor} for key, tensor in given[0].items()] if is_unnamed(given[0]) else given

    def _named(self, group: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Matches the tensors to the engine's inputs, and casts them to the inputs' types."""
        if not isinstance(group, Mapping) or not all(isinstance(x, Tensor) for x in group.values()):
            raise InputError("each sample must be a dict of tensors, by the names of the model's inputs.")
        inputs, paths = self.signature.arguments, self.signature.paths
        names = [binding.name for binding in inputs]
        aliases = dict.fromkeys(group, names[0]) if len(group) == len(names) == 1 else paths
        named = renamed(group, names, aliases)
        if len(named) != len(group) or named.keys() != set(names):
            raise InputError(
                f"the samples have {', '.join(map(str, list(group)[:8]))}, but the model is checked with "
                f"{', '.join(paths)}. Use those names, or change the example inputs with --input."
            )
        with about("in the samples"):
            return {b.name: cast_to(getattr(torch, b.dtype), b.name, named[b.name]) for b in inputs}

    def _split(self, group: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        inputs = self.signature.arguments
        ranks = {b.name: len(b.max_shape) for b in inputs}
        rows = {b.name: (b.min_shape[0], b.max_shape[0]) for b in inputs if b.max_shape}
        for count, part in enumerate(cut_into_calls(self._named(group), ranks, rows)):
            if count == SAMPLE_LIMIT:
                raise InputError(f"there are too many samples. Give at most {SAMPLE_LIMIT}.")
            with about("in the samples"):
                rules = self.signature.rules
                checked = {b.name: b.check(part[b.name], rules.get(b.name, ())) for b in inputs}
            yield checked


def cut_into_calls(
    tensors: Mapping[str, Tensor], ranks: Mapping[str, int], rows: Mapping[str, tuple[int, int]]
) -> Iterator[dict[str, Tensor]]:
    """Splits tensors into calls that the model accepts. ``ranks`` has the rank of each input.

    A tensor with one axis too few gets a batch axis. One with an axis too many is a stack of samples, and
    gives a call for each. A batch that is too large is split, for which ``rows`` has the smallest and the
    largest batch size of each input that may be split.
    """
    whole = {name: x[None] if x.ndim + 1 == ranks[name] else x for name, x in tensors.items()}
    stacked = [name for name, x in whole.items() if x.ndim == ranks[name] + 1]
    cut = stacked or [name for name, x in whole.items() if name in rows and x.shape[:1] > rows[name][1:]]
    if len(counts := {len(whole[name]) for name in cut}) > 1:
        raise InputError(f"{', '.join(cut)} must hold the same number of samples.")
    count, (least, step) = max(counts, default=1), rows[cut[0]] if cut and not stacked else (1, 1)
    for start in range(0, count, step):
        # If the last batch would be too small, it overlaps the previous batch.
        index = start if stacked else slice(min(start, count - least), start + step)
        yield whole | {name: whole[name][index] for name in cut}


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Crops or repeats ``x`` to a shape. Repeated batch entries are rolled so that they differ."""
    rows, is_a_mask = len(x) if x.ndim else 0, is_mask(x)
    for axis, size in enumerate(shape):
        # Keep the end of a left-padded mask, since a row of nothing but padding has no defined result.
        keeps_end = is_a_mask and axis > 0 and size < x.shape[axis] and not x.select(axis, 0).all()
        start = x.shape[axis] - size if keeps_end else 0
        x = x.index_select(axis, (torch.arange(size, device=x.device) + start) % x.shape[axis])
    if x.ndim > 1 and len(x) > rows and not is_a_mask:
        x = torch.cat([part.roll(i, 1) for i, part in enumerate(x.split(rows))])
    return x


def is_mask(x: Tensor) -> bool:
    return not x.is_floating_point() and bool(((x == 0) | (x == 1)).all())


def _grown(binding: Binding, steps: int) -> list[int]:
    sizes = zip(binding.min_shape, binding.opt_shape, binding.max_shape, strict=True)
    return [max(0, min(high, usual + steps * max(1, usual - low))) for low, usual, high in sizes]


def cast_to(dtype: torch.dtype, name: str, x: Tensor) -> Tensor:
    """Casts a sample's tensor to the input's type, and refuses values that the type cannot hold."""
    if x.is_complex() or (dtype.is_floating_point and x.dtype == torch.uint8):  # uint8 is raw pixels.
        raise InputError(
            f"{name} is {x.dtype}, but the model takes floats. Save what the model's processor gives."
        )
    cast = x.to(dtype)
    if dtype.is_floating_point:
        # A mask may hold infinity, or the lowest float32, which becomes the lowest value of the new type.
        wide = x.double()
        cast = torch.where(wide == torch.finfo(torch.float32).min, torch.finfo(dtype).min, cast)
        fits = bool((cast.isfinite() | wide.isinf()).all())
    else:
        fits = torch.equal(cast.double(), x.double())
    if not fits:
        raise InputError(f"{name} has NaN or values that do not fit {dtype_name(dtype)}. Fix those values.")
    return cast
