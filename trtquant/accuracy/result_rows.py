"""The error figures of one output, block or layer, and how they are shown in tables."""

from dataclasses import dataclass, field

from trtquant.core.wording import dims


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The errors of a result against the reference. docs/accuracy.md defines each figure.

    If nothing could be measured, every figure is None and ``problem`` says why.
    """

    relative_l2: float | None = None
    max_error: float | None = None
    cosine: float | None = None
    top1: float | None = None
    kl: float | None = None
    equal: float | None = None
    problem: str | None = None

    @property
    def badness(self) -> float:
        """A key for sorting, which is larger for a worse result."""
        return float("inf") if self.problem else self.relative_l2 or 0.0


@dataclass(frozen=True, kw_only=True)
class OutputCheck(Figures):
    name: str
    sample: str
    shape: tuple[int, ...]
    passed: bool
    sample_error: float | None = None
    row_error: float | None = None
    channel_error: float | None = None
    drift: float | None = None
    noise: float | None = None
    """The largest ``relative_l2`` between the reference and a run of it with rounding noise added."""
    limits: dict[str, float] = field(default_factory=dict)
    """For each figure, the widest limit that any of the samples had."""


@dataclass(frozen=True, kw_only=True)
class LayerCheck(Figures):
    name: str
    format: str
    bytes: int
    limit: float
    passed: bool
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class BlockCheck(Figures):
    """The worst result of any call of one block. Its relative figures are against what the block adds."""

    name: str
    calls: int
    result: str
    """Which of the block's results the figures are for. It may be an argument that the block writes to."""
    limit: float | None
    noise: float | None
    passed: bool


Row = OutputCheck | BlockCheck | LayerCheck
BLOCK_COLUMNS = ("block", "calls", "worst result", "relative L2", "noise", "limit", "")
OUTPUT_COLUMNS = (
    *("output", "sample", "shape", "relative L2", "noise", "worst row", "max error", "cosine"),
    *("top-1", "KL", ""),
)
LAYER_COLUMNS = ("layer", "format", "relative L2", "limit", "max error", "")


def output_cells(row: OutputCheck) -> tuple[str, ...]:
    shape = dims(row.shape)
    errors = map(number, (row.relative_l2, row.noise, row.row_error, row.max_error))
    cosine, top1 = number(row.cosine, ".6f"), number(row.top1 if row.equal is None else row.equal, ".1%")
    return row.name, row.sample, shape, *errors, cosine, top1, number(row.kl), _verdict(row)


def block_cells(row: BlockCheck) -> tuple[str, ...]:
    figures = map(number, (row.relative_l2, row.noise, row.limit))
    return row.name, str(row.calls), row.result or "-", *figures, _verdict(row)


def layer_cells(row: LayerCheck) -> tuple[str, ...]:
    return row.name, row.format, *map(number, (row.relative_l2, row.limit, row.max_error)), _verdict(row)


def number(value: float | None, style: str = ".3g") -> str:
    return "-" if value is None else format(value, style)


def _verdict(row: Row) -> str:
    return "" if row.passed else "FAILED"
