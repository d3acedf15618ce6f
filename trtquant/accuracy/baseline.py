"""Compares a check's result with a saved one (``--baseline``), and fails it if a figure has got worse."""

import dataclasses
import os
from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict

from trtquant.accuracy.limits import MINIMUMS, SCALED_ERRORS
from trtquant.accuracy.result import CheckResult
from trtquant.accuracy.result_rows import BlockCheck, Figures, LayerCheck, Row
from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.core.paths import expanded
from trtquant.core.wording import dims

SLACK = 0.1
"""A figure may be this much further from its perfect value than in the baseline, plus its allowance."""
_ALLOWANCE = {
    "relative_l2": 1e-4,
    "max_error": 1e-4,
    "cosine": 1e-7,
    "top1": 0.005,
    "kl": 1e-6,
    "equal": 0.005,
}
_ALLOWANCE |= dict.fromkeys(SCALED_ERRORS, 1e-4)
_SAVE_AGAIN = "Save a new baseline with --save-baseline."


class _Saved(BaseModel):
    """Lets pydantic validate a saved result, and refuse NaN and infinity in it."""

    model_config = ConfigDict(allow_inf_nan=False)
    result: CheckResult


def read(path: str | os.PathLike[str]) -> CheckResult:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InputError("baseline must be the path of a file that save_baseline wrote.")
    data = json_metadata.read(expanded(path), _SAVE_AGAIN)
    if data.get("format_version") != 1 or "ran_on" not in data:
        raise InputError(f"{path} is not a baseline that this version of trtquant reads. {_SAVE_AGAIN}")
    saved = json_metadata.validated(_Saved, {"result": data}, str(path), _SAVE_AGAIN).result
    if not saved.passed or not any(row.max_error is not None for row in saved.outputs):
        raise InputError(f"{path} is from a check that failed or compared nothing. {_SAVE_AGAIN}")
    return saved


def refuse_other_setup(saved: CheckResult, target: str, ran_on: str) -> None:
    if (saved.target, saved.ran_on) != (target, ran_on):
        raise InputError(
            f"the baseline is from the {saved.ran_on} for {saved.target}, but this check runs the {ran_on} "
            f"for {target}. {_SAVE_AGAIN}"
        )


def gated(result: CheckResult, saved: CheckResult) -> CheckResult:
    """Adds a failure to ``result`` for each figure that is worse than in ``saved``.

    A missing figure counts as worse. Otherwise a check could pass by comparing less.
    """
    refuse_other_setup(saved, result.target, result.ran_on)
    failures = []
    if result.reference != saved.reference:
        failures.append(f"The reference is {result.reference}, but the baseline used {saved.reference}.")
    rows: tuple[Row, ...] = (*result.blocks, *result.layers, *result.outputs)
    earlier: tuple[Row, ...] = (*saved.blocks, *saved.layers, *saved.outputs)
    now, worse = {_key(row): row for row in rows}, set()
    for old in earlier:
        new = now.get(key := _key(old))
        for change in ["it is in the baseline, but was not compared"] if new is None else _worse(new, old):
            failures.append(f"{key}: {change}.")
            worse.add(key)
    outputs = (dataclasses.replace(r, passed=r.passed and _key(r) not in worse) for r in result.outputs)
    layers = (dataclasses.replace(r, passed=r.passed and _key(r) not in worse) for r in result.layers)
    blocks = (dataclasses.replace(r, passed=r.passed and _key(r) not in worse) for r in result.blocks)
    return dataclasses.replace(
        result,
        outputs=tuple(outputs),
        layers=tuple(sorted(layers, key=lambda row: row.passed)),
        blocks=tuple(sorted(blocks, key=lambda row: row.passed)),
        failures=(*result.failures, *failures),
    )


def _key(row: Row) -> str:
    if isinstance(row, BlockCheck):
        return f"Block {row.name}"
    if isinstance(row, LayerCheck):
        return f"Layer {row.name}"
    return f"Output {row.name} ({row.sample}, {dims(row.shape)})"


def _worse(new: Figures, old: Figures) -> Iterator[str]:
    for name, allowance in _ALLOWANCE.items():
        now, before = getattr(new, name, None), getattr(old, name, None)
        if before is None or new.problem:
            continue
        if now is None:
            yield f"{name} is in the baseline, but was not measured"
        elif _distance(name, now) > (1 + SLACK) * _distance(name, before) + allowance:
            yield f"{name} went from {before:.8g} to {now:.8g}"
    if isinstance(new, LayerCheck) and isinstance(old, LayerCheck):
        if new.format != old.format:
            yield f"its format went from {old.format} to {new.format}"
        elif new.bytes > old.bytes:
            yield f"its size went from {old.bytes} to {new.bytes} bytes"


def _distance(name: str, value: float) -> float:
    return 1 - value if name in MINIMUMS else value
