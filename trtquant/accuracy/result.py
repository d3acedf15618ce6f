"""What a check found. Plain data, which the command line handles with no heavy import."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trtquant import writing
from trtquant.errors import InputError
from trtquant.report import aligned, printable

ReferenceKind = Literal["eager", "dequantized", "reader"]
REFERENCES: dict[ReferenceKind, str] = {
    "eager": "the model, run eagerly by its own library",
    "dequantized": "the library's dequantized weights in a float32 model",
    "reader": "the model as trtquant read it, so our own reader is on both sides",
}
_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class Figures:
    """docs/accuracy.md defines them. All are None where ``problem`` says why nothing was measured."""

    relative_l2: float | None = None
    max_error: float | None = None
    cosine: float | None = None
    top1: float | None = None
    kl: float | None = None
    equal: float | None = None
    problem: str | None = None

    @property
    def badness(self) -> float:
        return float("inf") if self.problem else self.relative_l2 or 0.0


@dataclass(frozen=True, kw_only=True)
class OutputCheck(Figures):
    name: str
    sample: str
    shape: tuple[int, ...]
    passed: bool


@dataclass(frozen=True, kw_only=True)
class LayerCheck(Figures):
    name: str
    format: str
    bytes: int
    limit: float
    passed: bool
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """It comes from ``trtquant.check``. ``str`` gives a summary."""

    target: str
    ran_on: Literal["engine", "simulator"]
    reference: ReferenceKind
    limits: dict[str, float]
    outputs: tuple[OutputCheck, ...]
    layers: tuple[LayerCheck, ...]
    """The worst first."""
    failures: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(self), allow_nan=False))
        return {"format_version": 1, "passed": self.passed} | data

    def save_baseline(self, path: str | os.PathLike[str]) -> None:
        """For ``check(baseline=path)``."""
        if not self.passed:
            raise InputError(f"the check failed, so {path} was not written. Mend that, or set other limits.")
        writing.text(path, json.dumps(self.to_dict(), indent=1) + "\n")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """One self-contained page, with the error and the size of each layer as charts."""
        from trtquant.accuracy.page import render

        writing.text(path, render(self))

    @property
    def _heading(self) -> list[str]:
        subject = "engine" if self.ran_on == "engine" else "simulated network"
        limits = ", ".join(f"{name} {value:.3g}" for name, value in self.limits.items())
        return [
            f"Checked the {subject} for {self.target} against {REFERENCES[self.reference]}.",
            f"Limits: {limits}",
        ]

    def __str__(self) -> str:
        worst = sorted(self.outputs, key=lambda row: (row.passed, -row.badness))[:_SHOWN]
        outputs = [output_cells(row) for row in self.outputs if row in worst]
        layers = [layer_cells(row) for row in self.layers[:_SHOWN]]
        blocks = [
            self._heading,
            [*aligned([OUTPUT_COLUMNS, *outputs]), *_more(self.outputs, "outputs")] if outputs else [],
            [*aligned([LAYER_COLUMNS, *layers]), *_more(self.layers, "layers")] if layers else [],
            list(self.notes),
            ["Passed"] if self.passed else ["Failed", *self.failures[:_SHOWN], *_more(self.failures, "")],
        ]
        return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


OUTPUT_COLUMNS = ("output", "sample", "shape", "relative L2", "max error", "cosine", "top-1", "KL", "")
LAYER_COLUMNS = ("layer", "format", "relative L2", "limit", "max error", "")


def output_cells(row: OutputCheck) -> tuple[str, ...]:
    errors = number(row.relative_l2), number(row.max_error), number(row.cosine, ".6f")
    logits = number(row.top1 if row.equal is None else row.equal, ".1%"), number(row.kl)
    return row.name, row.sample, "x".join(map(str, row.shape)) or "scalar", *errors, *logits, _verdict(row)


def layer_cells(row: LayerCheck) -> tuple[str, ...]:
    return row.name, row.format, *map(number, (row.relative_l2, row.limit, row.max_error)), _verdict(row)


def number(value: float | None, style: str = ".3g") -> str:
    return "-" if value is None else format(value, style)


def _verdict(row: OutputCheck | LayerCheck) -> str:
    return "" if row.passed else "FAILED"


def _more(items: Sequence[object], what: str) -> list[str]:
    more = len(items) - _SHOWN
    return [f"and {more} more {what}".strip()] if more > 0 else []
