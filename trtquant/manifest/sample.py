"""``model.sample``: made-up calls of an engine with the simulator's results, as a safetensors file.

An input is stored as a short pattern that repeats to fill its shape, and a large output as a selection of its
values, so the file stays small for any model. Tensors are named ``CALL/ROLE/NAME``.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import safetensors.torch
from pydantic import Field, TypeAdapter
from torch import Tensor

from trtquant.core.errors import blaming_input
from trtquant.manifest.engine_json import COPY_AGAIN

_KEY = "trtquant"


@dataclass(frozen=True)
class Pattern:
    shape: tuple[int, ...]
    values: Tensor

    def filled(self) -> Tensor:
        count = math.prod(self.shape)
        return self.values.repeat(-(-count // len(self.values)))[:count].view(self.shape)


@dataclass(frozen=True)
class Expected:
    shape: tuple[int, ...]
    places: Tensor
    """Indices into the flattened output."""
    values: Tensor
    limit: float = 0.0

    def error(self, output: Tensor) -> float:
        """For floats, the RMS of each value's error over that value's size. Otherwise, the share that differ.

        A size is measured from the median, and is at least the typical one. So neither a common offset, as
        logits have, nor a few huge values can hide an error in the rest.
        """
        actual = output.flatten()[self.places.to(output.device)].cpu()
        if not self.values.is_floating_point():
            return (actual != self.values).double().mean().item()
        actual, expected = actual.double(), self.values.double()
        centre = expected.nan_to_num(0, 0, 0).median()
        sizes = (expected - centre).abs()
        typical = sizes[sizes > 0].median() if sizes.any() else centre.abs()
        errors = (actual - expected) / sizes.clamp(min=typical.item() or 1.0)
        return (
            errors.where(actual != expected, 0).square().mean().sqrt().nan_to_num(math.inf, math.inf).item()
        )


@dataclass(frozen=True)
class SampleCall:
    inputs: dict[str, Pattern]
    outputs: dict[str, Expected]


@dataclass(frozen=True)
class _Described:
    shapes: dict[str, tuple[int, ...]]
    limits: Annotated[dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]], Field(min_length=1)]


def to_bytes(calls: Sequence[SampleCall]) -> bytes:
    tensors: dict[str, Tensor] = {}
    described = []
    for number, call in enumerate(calls):
        tensors |= {f"{number}/input/{name}": x.values for name, x in call.inputs.items()}
        for name, y in call.outputs.items():
            tensors |= {f"{number}/places/{name}": y.places, f"{number}/output/{name}": y.values}
        shapes = {name: x.shape for name, x in call.inputs.items()} | {
            n: y.shape for n, y in call.outputs.items()
        }
        described.append({"shapes": shapes, "limits": {name: y.limit for name, y in call.outputs.items()}})
    return safetensors.torch.save(
        {key: x.clone() for key, x in tensors.items()}, {_KEY: json.dumps(described)}
    )


def from_bytes(data: bytes) -> list[SampleCall]:
    calls = []
    with blaming_input("model.sample is not a sample that trtquant can read", COPY_AGAIN):
        tensors: dict[str, Tensor] = safetensors.torch.load(data)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        for n, call in enumerate(TypeAdapter(list[_Described]).validate_json(header["__metadata__"][_KEY])):
            shapes, limits = call.shapes, call.limits
            inputs = {k: Pattern(shapes[k], tensors[f"{n}/input/{k}"]) for k in shapes if k not in limits}
            outputs = {
                k: Expected(shapes[k], tensors[f"{n}/places/{k}"], tensors[f"{n}/output/{k}"], limits[k])
                for k in limits
            }
            calls.append(SampleCall(inputs, outputs))
    return calls
