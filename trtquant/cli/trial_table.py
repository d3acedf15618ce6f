"""``trtquant doctor --gpu``: runs each trial in its own process, so a crash or hang ends only that one."""

from collections.abc import Mapping, Sequence
from typing import Any

from trtquant.cli import child, streams
from trtquant.cli.job import Job
from trtquant.cli.trials import TRIALS
from trtquant.core.errors import TrtQuantError
from trtquant.core.wording import aligned

_TIME_LIMIT = 600
_ENGINE_COLUMNS = {
    "fused": "Fused",
    "verify_error": "Against the simulator",
    "check_error": "Against eager",
    "verify_seconds": "Load and verify, s",
    "engine_ms": "Engine, ms",
    "pytorch_ms": "PyTorch fp16, ms",
}
_BLOCK_COLUMNS = {
    "format": "Format",
    "fused": "Fused",
    "check_error": "Against eager",
    "first_call_seconds": "First call, s",
    "engine_ms": "Engines, ms",
    "pytorch_ms": "PyTorch fp16, ms",
    "host_microseconds": "Host, microseconds a block",
    "copy_gb_per_second": "Copies, GB/s",
}
FIGURES = tuple(_ENGINE_COLUMNS | _BLOCK_COLUMNS)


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
    trials, found = data["trials"], []
    for of_blocks, columns in ((False, _ENGINE_COLUMNS), (True, _BLOCK_COLUMNS)):
        found += ["", *_table([row for row in trials if TRIALS[row["name"]].blocks == of_blocks], columns)]
    reasons = [f"- {row['name']}: {row['reason']}" for row in trials if row["reason"]]
    return [*found, *(["", *reasons] if reasons else []), "", "To report a failure, paste all of this."]


def _table(trials: Sequence[Mapping[str, Any]], columns: Mapping[str, str]) -> list[str]:
    """A Markdown table, which reads as well in a terminal as in a bug report."""
    rows = [("Trial", "Result", *columns.values()), ("---",) * (2 + len(columns))]
    rows += [(row["name"], row["result"], *(_cell(row[key]) for key in columns)) for row in trials]
    return aligned([[*(f"| {cell}" for cell in row), "|"] for row in rows])


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
