"""``trtquant doctor --gpu``: runs each trial in its own process, so a crash or hang ends only that one."""

from collections.abc import Mapping
from typing import Any

from trtquant.cli import child, streams
from trtquant.cli.job import Job
from trtquant.cli.trials import TRIALS
from trtquant.core.errors import TrtQuantError
from trtquant.core.wording import aligned

_TIME_LIMIT = 600
FIGURES = ("fused", "verify_error", "check_error", "verify_seconds", "engine_ms", "pytorch_ms")
_HEADINGS = (
    "Fused",
    "Against the simulator",
    "Against eager",
    "Load and verify, s",
    "Engine, ms",
    "PyTorch fp16, ms",
)


def run_all(*, verbose: bool) -> list[dict[str, Any]]:
    rows = []
    for place, name in enumerate(TRIALS, start=1):
        streams.remark(f"Trial {place} of {len(TRIALS)}: {name}\n")
        try:
            found = child.run(Job(name, "trial", verbose=verbose, seconds=_TIME_LIMIT))
        except TrtQuantError as error:
            found = {"result": "FAILED", "reason": str(error)}
        rows.append({"name": name, "reason": None, **dict.fromkeys(FIGURES), **found})
    return rows


def lines(data: Mapping[str, Any]) -> list[str]:
    """A Markdown table, which reads as well in a terminal as in a bug report."""
    rows = [("Trial", "Result", *_HEADINGS), ("---",) * (2 + len(_HEADINGS))]
    rows += [(row["name"], row["result"], *(_cell(row[key]) for key in FIGURES)) for row in data["trials"]]
    table = aligned([[*(f"| {cell}" for cell in row), "|"] for row in rows])
    reasons = [f"- {row['name']}: {row['reason']}" for row in data["trials"] if row["reason"]]
    return ["", *table, *(["", *reasons] if reasons else []), "", "To report a failure, paste all of this."]


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
