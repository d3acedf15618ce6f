"""Makes the example inputs for export, from the inputs that SOURCE supplies and from ``--input``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ShapesCollection

from trtquant.backend.export import positional_names
from trtquant.cli.input_spec import InputSpec
from trtquant.cli.sources import Source
from trtquant.core.errors import InputError
from trtquant.families.example_inputs import dimensions
from trtquant.manifest.signature import Signature


@dataclass
class ExampleCall:
    args: list[Any]
    kwargs: dict[str, Any]
    dynamic_shapes: ShapesCollection | None = None
    specs: dict[str, InputSpec] = field(default_factory=dict)


Filler = Callable[[str, Tensor, object], Tensor]
"""Gives an input realistic values. It takes the input's name, a tensor of ones with the wanted shape and
dtype, and the value that the source supplied for that input, if any."""


def call_for(source: Source, specs: Sequence[InputSpec], fill: Filler | None = None) -> ExampleCall:
    """Applies ``--input`` to the source's inputs: by name, or by position for a spec that has no name.

    If there are neither specs nor inputs, the call is empty, and the model's family supplies inputs later.
    """
    example = ExampleCall(list(source.args), dict(source.kwargs))
    if not isinstance(source.model, nn.Module):
        return example
    names = positional_names(source.model, max(len(specs), len(source.args)))
    values = dict(zip(names, source.args, strict=False)) | source.kwargs
    for position, spec in enumerate(specs):
        name = spec.name or (names[position] if position < len(names) else f"number {position + 1}")
        if name not in (*names, *source.kwargs) or name in example.specs:
            problem = "is given twice" if name in example.specs else "is not an input of the model"
            raise InputError(f"--input {name} {problem}. Its inputs are {', '.join(names)}.")
        example.specs[name], old = spec, values.get(name)
        ones = _ones(name, spec, old, source.model)
        values[name] = ones if fill is None else fill(name, ones, old)
        if dynamic := dimensions(spec.axes):
            example.dynamic_shapes = example.dynamic_shapes or ShapesCollection()
            example.dynamic_shapes[values[name]] = dynamic
    # Values for the leading parameters go by position, so that the engine's callers may pass them that way.
    example.args[: len(names)] = [values.pop(name) for name in takewhile(lambda name: name in values, names)]
    example.kwargs = values
    return example


def check_ranges(example: ExampleCall, signature: Signature) -> None:
    """Refuses a range that export has narrowed, which it does silently if the model's code requires it."""
    bindings = {binding.name: binding for binding in signature.inputs}
    for name, spec in example.specs.items():
        binding = bindings[signature.paths[name]]
        ranges = zip(spec.axes, binding.min_shape, binding.max_shape, strict=True)
        if any(axis.low < low or high < axis.high for axis, low, high in ranges):
            raise InputError(f"--input {name}: the model allows only {binding.describe()}. Narrow the range.")


def _ones(name: str, spec: InputSpec, old: object, model: nn.Module) -> Tensor:
    shape = [axis.example for axis in spec.axes]
    floats = [parameter for parameter in model.parameters() if parameter.is_floating_point()]
    if spec.dtype is not None:
        dtype = getattr(torch, spec.dtype)
    elif isinstance(old, Tensor):
        dtype = old.dtype
    elif name.endswith(("_ids", "_mask")):
        dtype = torch.int64
    else:
        dtype = floats[0].dtype if floats else torch.float32
    return torch.ones(shape, dtype=dtype, device=floats[0].device if floats else None)
