"""The subject of a check: trtquant's version of a model, which is compared with a reference."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trtquant.accuracy.block_checks import BlockChecks
from trtquant.accuracy.layers import LayerChecks
from trtquant.accuracy.noise import Noise
from trtquant.accuracy.reference import Reference
from trtquant.accuracy.result import ReferenceKind
from trtquant.accuracy.samples import Sample, resized
from trtquant.compiler import pipeline
from trtquant.core.errors import InputError
from trtquant.core.target import Target
from trtquant.core.wording import some
from trtquant.manifest.report import LayerReport, PlanReport
from trtquant.runtime.engine import Engine

Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Request:
    """The arguments of ``check`` that say what to run."""

    inputs: pipeline.Inputs
    kwargs: Mapping[str, Any] | None
    dynamic_shapes: Any
    samples: Sequence[Mapping[str, Tensor]] | None
    engine: Engine | str | os.PathLike[str] | None
    text: Tensor | None
    """Tokens to put in place of inferred ones."""
    options: dict[str, Any]

    @property
    def has_inputs(self) -> bool:
        return bool(isinstance(self.inputs, Tensor) or self.inputs or self.kwargs)

    def sample(self, example: pipeline.Example) -> Sample:
        """The example inputs as a sample. An exported program supplies its own if none were given."""
        model, args, named = example.model, example.args, example.kwargs
        named = named if example.inferred is None else example.inferred.values()
        if isinstance(model, ExportedProgram) and not args and not named:
            if model.example_inputs is None:
                raise InputError("the exported program was saved without example inputs. Pass them to check.")
            args, named = model.example_inputs
        if self.text is not None and (ids := named.get("input_ids")) is not None:
            ids.copy_(resized(self.text, [ids.numel()]).view(ids.shape))
        return Sample("usual", tuple(args), dict(named))


class Subject(ABC):
    """Making one only validates the options. ``start`` does the slow work, and sets the fields below."""

    source: pipeline.Model
    """The model that references are made of."""
    rows: Sequence[LayerReport]
    step: float
    """The size of one rounding, from ``step_of``."""
    output_names: list[str]
    remarks: list[str]

    def __init__(self, model: object, request: Request, gpu: Target, *, is_on_gpu: bool) -> None:
        self.name, self.request, self.gpu, self.target = type(model).__name__, request, gpu, str(gpu)
        self.ran_on: Literal["engine", "simulator"] = "engine" if is_on_gpu else "simulator"

    @abstractmethod
    def start(self) -> list[Sample]:
        """Returns the user's samples, followed by the made-up ones."""

    @abstractmethod
    def reference(self, wanted: ReferenceKind) -> Reference: ...

    @abstractmethod
    def run(self, sample: Sample) -> Outputs:
        """Runs the engines or the simulator."""

    @abstractmethod
    def outputs(self, result: object) -> Outputs:
        """The tensors in a result of either side, by name."""

    @abstractmethod
    def layer_checks(self, reference: Reference) -> LayerChecks: ...

    def block_checks(self, noise: Noise, limit: float | None) -> BlockChecks | None:
        return None

    def refusal(self, sample: Sample) -> str:
        """Why this sample cannot be run, or an empty string if it can."""
        return ""

    @property
    def plans(self) -> tuple[PlanReport, ...]:
        return ()

    def notes(self) -> list[str]:
        notes = list(self.remarks)
        if self.ran_on == "engine" and self.rows:
            notes.append("The figures for layers come from the simulator.")
        if inexact := [row for row in self.rows if row.exact is False]:
            notes.append(f"{some([row.name for row in inexact])}: not exact. {inexact[0].note}")
        return notes


def step_of(dtypes: Collection[object]) -> float:
    """The machine epsilon of the coarsest float type that a model computes in.

    float32 counts as float16, because a GPU multiplies it as TF32, which has float16's precision.
    """
    return torch.finfo(torch.bfloat16 if torch.bfloat16 in dtypes else torch.float16).eps
