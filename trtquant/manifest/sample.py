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
import torch
from pydantic import Field, TypeAdapter
from torch import Tensor

from trtquant.core.errors import blaming_input
from trtquant.manifest.engine_json import COPY_AGAIN

_KEY = "trtquant"
_ROW_VALUES = 32
"""With fewer stored values than this in a row of the last axis, the whole output counts as one row."""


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
    """Ascending indices into the flattened output."""
    values: Tensor
    limit: float = 0.0

    def error(self, output: Tensor) -> float:
        """For integers, the share that differ. For floats, about 1.4 if the two are unrelated.

        It is infinite for NaN, and for an output that is constant where it should vary.
        """
        actual = output.flatten()[self.places.to(output.device)].cpu()
        if not self.values.is_floating_point():
            return (actual != self.values).double().mean().item()
        is_finite = self.values.isfinite()
        if not torch.equal(actual[~is_finite], self.values[~is_finite]):
            return math.inf
        rows = (self.places[is_finite] // (self.shape or (1,))[-1]).unique_consecutive(return_counts=True)[1]
        counts = rows.tolist() if rows.sum() >= _ROW_VALUES * len(rows) else [int(rows.sum())]
        error = (
            _distance(actual[is_finite].double(), self.values[is_finite].double(), counts) if counts else 0
        )
        return math.inf if math.isnan(error) else error


def _distance(actual: Tensor, expected: Tensor, counts: list[int]) -> float:
    """Compares each row's median, and apart from that the values' deviations from it.

    A deviation's error counts relative to its own size, or to the typical size if that is larger. So neither
    an offset, as logits have, nor a few huge values can hide an error in the rest.
    """
    centres = [
        torch.cat([row.median().expand(len(row)) for row in x.split(counts)]) for x in (actual, expected)
    ]
    ours, theirs = actual - centres[0], expected - centres[1]
    offset, sizes = _rms(centres[1]), theirs.abs()
    typical = sizes[sizes > 0].median().item() if sizes.any() else offset or 1.0
    ours, theirs = (x / sizes.clamp(min=typical) for x in (ours, theirs))
    error = math.hypot(_rms(ours - theirs), _rms(centres[0] - centres[1]) / max(offset, typical))
    # The rounding noise of a deep 4-bit model is nearly as large as the error of an output of zeros. So an
    # output that varies less than it should has its error raised by that factor.
    if not ours.any():
        return math.inf if theirs.any() else error
    return error * max(1.0, _rms(theirs) / _rms(ours))


def _rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item()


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
