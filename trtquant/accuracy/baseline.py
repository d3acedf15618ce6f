"""An earlier result, as a gate on a later one."""

import dataclasses
import os
from collections.abc import Iterator

from pydantic import BaseModel, ConfigDict

from trtquant import metadata
from trtquant.accuracy.limits import FLOORS
from trtquant.accuracy.result import CheckResult, Figures, LayerCheck, OutputCheck
from trtquant.errors import InputError
from trtquant.paths import expanded

SLACK = 0.1
"""A figure may move this much further from perfect, and by its noise below."""
_NOISE = {"relative_l2": 1e-4, "max_error": 1e-4, "cosine": 1e-7, "top1": 0.005, "kl": 1e-6, "equal": 0.005}
_AGAIN = "Save a new one with --save-baseline."


class _Saved(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    result: CheckResult


def read(path: str | os.PathLike[str]) -> CheckResult:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InputError("baseline must be the path of a file that save_baseline wrote.")
    data = metadata.read(expanded(path), _AGAIN)
    if data.get("format_version") != 1 or "ran_on" not in data:
        raise InputError(f"{path} is not a baseline that this trtquant reads. {_AGAIN}")
    saved = metadata.validated(_Saved, {"result": data}, str(path), _AGAIN).result
    if not saved.passed or not any(row.max_error is not None for row in saved.outputs):
        raise InputError(f"{path} is from a check that failed or compared nothing. {_AGAIN}")
    return saved


def refuse_other_setup(saved: CheckResult, target: str, ran_on: str) -> None:
    if (saved.target, saved.ran_on) != (target, ran_on):
        raise InputError(
            f"the baseline is from the {saved.ran_on} for {saved.target}, but this check runs the {ran_on} "
            f"for {target}. {_AGAIN}"
        )


def gated(result: CheckResult, saved: CheckResult) -> CheckResult:
    """A figure that is gone counts as worse, or a check could pass by comparing less."""
    refuse_other_setup(saved, result.target, result.ran_on)
    failures = []
    if result.reference != saved.reference:
        failures.append(f"The reference is {result.reference}, and in the baseline {saved.reference}.")
    rows: tuple[OutputCheck | LayerCheck, ...] = (*result.layers, *result.outputs)
    earlier: tuple[OutputCheck | LayerCheck, ...] = (*saved.layers, *saved.outputs)
    now, worse = {_key(row): row for row in rows}, set()
    for old in earlier:
        new = now.get(key := _key(old))
        for change in ["it is in the baseline, but was not compared"] if new is None else _worse(new, old):
            failures.append(f"{key}: {change}.")
            worse.add(key)
    outputs = (dataclasses.replace(r, passed=r.passed and _key(r) not in worse) for r in result.outputs)
    layers = (dataclasses.replace(r, passed=r.passed and _key(r) not in worse) for r in result.layers)
    return dataclasses.replace(
        result,
        outputs=tuple(outputs),
        layers=tuple(sorted(layers, key=lambda row: row.passed)),
        failures=(*result.failures, *failures),
    )


def _key(row: OutputCheck | LayerCheck) -> str:
    if isinstance(row, LayerCheck):
        return f"Layer {row.name}"
    return f"Output {row.name} ({row.sample}, {'x'.join(map(str, row.shape)) or 'scalar'})"


def _worse(new: Figures, old: Figures) -> Iterator[str]:
    for name, noise in _NOISE.items():
        now, before = getattr(new, name), getattr(old, name)
        if before is None or new.problem:
            continue
        if now is None:
            yield f"{name} is in the baseline, but was not measured"
        elif _distance(name, now) > (1 + SLACK) * _distance(name, before) + noise:
            yield f"{name} went from {before:.8g} to {now:.8g}"
    if isinstance(new, LayerCheck) and isinstance(old, LayerCheck):
        if new.format != old.format:
            yield f"its format went from {old.format} to {new.format}"
        elif new.bytes > old.bytes:
            yield f"its size went from {old.bytes} to {new.bytes} bytes"


def _distance(name: str, value: float) -> float:
    return 1 - value if name in FLOORS else value
