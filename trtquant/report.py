"""What happened to each quantized layer."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LayerReport:
    """One row of the report; docs/reference.md explains the fields. None means not known."""

    name: str
    source: str
    format: str
    lowering: str
    exact: bool | None
    fused: bool | None = None
    bits_per_weight: float | None = None
    weight_error: float | None = None
    note: str = ""
    weights: int = 0
    input_format: str | None = None
    declined: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """The layers of a model and, once it is built, the builder's figures. ``str`` gives a table."""

    target: str
    layers: tuple[LayerReport, ...]
    plan_bytes: int | None = None
    weight_bytes: int | None = None
    scratch_bytes: int | None = None
    kernels: int | None = None
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        data = dataclasses.asdict(self)
        return data | {"layers": list(data["layers"]), "notes": list(self.notes)}

    def __str__(self) -> str:
        groups = defaultdict(list)
        for layer in self.layers:
            groups[layer.format, layer.source, layer.lowering].append(layer)
        rows = [("format", "source", "layers", "lowering", "bits/weight", "exact", "fused")]
        for (format, source, lowering), layers in groups.items():
            exact = _share([layer.exact for layer in layers])
            fused = _share([layer.fused for layer in layers])
            rows.append((format, source, str(len(layers)), lowering, _bits(layers), exact, fused))
        lines = [f"Target {self.target}", "", *aligned(rows)]
        for block in (self._figures(), self._remarks()):
            lines += ["", *block] if block else []
        return "\n".join(printable(line) for line in lines)

    def _figures(self) -> list[str]:
        sizes = {"plan": self.plan_bytes, "weights in it": self.weight_bytes, "scratch": self.scratch_bytes}
        figures = [f"{label} {size / 1e6:.1f} MB" for label, size in sizes.items() if size is not None]
        if self.kernels is not None:
            figures.append(f"{self.kernels} kernels")
        return [", ".join(figures).replace("plan", "Plan")] if figures else []

    def _remarks(self) -> list[str]:
        names = defaultdict(list)
        for layer in self.layers:
            if layer.note:
                names[layer.note].append(layer.name)
        return [*(f"{some(layers)}: {note}" for note, layers in names.items()), *self.notes]


def some(names: Sequence[str], shown: int = 2) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def printable(text: str) -> str:
    """Names come from users' files: their control characters must not reach a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _bits(layers: Sequence[LayerReport]) -> str:
    weights = sum(layer.weights for layer in layers)
    bits = sum(layer.weights * (layer.bits_per_weight or 0) for layer in layers)
    return f"{bits / weights:.2f}" if weights else "-"


def _share(flags: Sequence[bool | None]) -> str:
    counts = Counter(flags)
    return "-" if counts[None] == len(flags) else f"{counts[True]}/{len(flags)}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
