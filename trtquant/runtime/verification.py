"""``Engine.verify``: runs the calls that were stored with an engine, and compares the results."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trtquant.core.wording import aligned, dims, printable

if TYPE_CHECKING:
    import torch

    from trtquant.manifest.sample import Expected, SampleCall
    from trtquant.manifest.signature import Signature

_SHOWN = 8


@dataclass(frozen=True)
class OutputResult:
    call: str
    """The first input's name and shape."""
    name: str
    error: float | None
    """None if it cannot be measured, and ``problem`` then says why."""
    limit: float
    problem: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.limit


@dataclass(frozen=True)
class Verification:
    """How an engine's results on the GPU compare with the simulator's. It is true if they match."""

    outputs: tuple[OutputResult, ...]

    @property
    def passed(self) -> bool:
        return bool(self.outputs) and all(output.passed for output in self.outputs)

    def __bool__(self) -> bool:
        return self.passed

    @property
    def worst(self) -> list[OutputResult]:
        """The outputs in the order of their error over their limit, from the largest."""
        return sorted(self.outputs, key=lambda y: -math.inf if y.error is None else -y.error / (y.limit or 1))

    def to_dict(self) -> dict[str, Any]:
        outputs = [dataclasses.asdict(output) | {"passed": output.passed} for output in self.outputs]
        return {"passed": self.passed, "outputs": outputs}

    def __str__(self) -> str:
        rows = [("call", "output", "error", "limit", "")]
        for y in self.worst[:_SHOWN]:
            error = y.problem or f"{y.error:.2g}"
            rows.append((y.call, y.name, error, f"{y.limit:.2g}", "" if y.passed else "FAILED"))
        lines = aligned(rows) + [f"and {len(self.outputs) - _SHOWN} more"] * (len(self.outputs) > _SHOWN)
        verdict = (
            "Passed: the GPU computes what the simulator computed when the engine was built."
            if self.passed
            else "Failed: the GPU does not compute what the simulator computed. Do not use this engine here. "
            "Run trtquant doctor --gpu, and report both outputs."
        )
        return "\n".join(map(printable, [*lines, "", verdict]))


def verify(
    calls: "Sequence[SampleCall]",
    signature: "Signature",
    device: "torch.device",
    run: "Callable[[Mapping[str, torch.Tensor]], Mapping[str, torch.Tensor]]",
) -> Verification:
    rows = []
    for call in calls:
        inputs = {name: pattern.filled().to(device) for name, pattern in call.inputs.items()}
        results = {**run(inputs), **{output: inputs[cache] for output, cache in signature.caches.items()}}
        first = signature.inputs[0].name
        label = f"{first} {dims(inputs[first].shape)}"
        rows += [_compared(label, name, expected, results[name]) for name, expected in call.outputs.items()]
    return Verification(tuple(rows))


def _compared(call: str, name: str, expected: "Expected", actual: "torch.Tensor") -> OutputResult:
    if actual.shape != expected.shape:
        return OutputResult(
            call, name, None, expected.limit, f"{dims(actual.shape)}, not {dims(expected.shape)}"
        )
    # A stored result holds no NaN anywhere, so the values that were not selected can be judged that far.
    if actual.isnan().any():
        return OutputResult(call, name, None, expected.limit, "NaN")
    if math.isinf(error := expected.error(actual)):
        return OutputResult(call, name, None, expected.limit, "constant or infinite")
    return OutputResult(call, name, error, expected.limit)
