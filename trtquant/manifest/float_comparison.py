"""The report's section on the accuracy that ``--quantize`` lost, measured against the float model."""

from dataclasses import dataclass

_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class OutputLoss:
    """The error of one output over all the samples. docs/quantizing.md defines the figures."""

    name: str
    relative_l2: float | None = None
    median_channel_l2: float | None = None
    """The relative L2 error of the median channel, which one huge channel cannot dominate."""
    top1: float | None = None
    kl: float | None = None
    equal: float | None = None
    choices: int | None = None
    """The number of top-1 choices, or of integer values, that were compared."""
    values: int | None = None
    problem: str | None = None

    @property
    def error(self) -> float:
        return max(self.relative_l2 or 0.0, self.median_channel_l2 or 0.0)

    @property
    def agreement(self) -> float | None:
        return self.equal if self.top1 is None else self.top1

    @property
    def loss(self) -> float:
        return self.error if self.agreement is None else 1 - self.agreement

    def __str__(self) -> str:
        figures = {"KL": self.kl, "relative L2": self.relative_l2}
        if self.error > 1.5 * (self.relative_l2 or 0.0):
            figures["and in the median channel"] = self.error
        parts = [f"{name} {value:.3g}" for name, value in figures.items() if value is not None]
        if self.agreement is not None and self.choices:
            what = "value" if self.top1 is None else "first choice"
            same = round(self.agreement * self.choices)
            parts.insert(0, f"the same {what} in {same} of {self.choices} ({self.agreement:.1%})")
        return f"{self.name}: {self.problem or ', '.join(parts)}"


@dataclass(frozen=True, kw_only=True)
class FloatComparison:
    recipe: str
    data: str | None = None
    """A description of the data that both models ran on. None if they were not compared."""
    calibrated_on_data: bool = False
    outputs: tuple[OutputLoss, ...] = ()
    """Sorted from the largest loss to the smallest."""
    not_compared: str | None = None
    """If the models were not compared: why not, and what the user can do about it."""

    def lines(self) -> list[str]:
        if self.not_compared is not None:
            return [f"What quantizing to {self.recipe} cost is not known, since {self.not_compared}."]
        seen = " (also the calibration data, so other data may lose more)" if self.calibrated_on_data else ""
        more = len(self.outputs) - _SHOWN
        return [
            f"Quantized to {self.recipe}, against the float model on {self.data}{seen}:",
            *(f"  {output}" for output in self.outputs[:_SHOWN]),
            *([f"  and {more} more outputs"] if more > 0 else []),
        ]
