"""For users' own test suites."""

from typing import TYPE_CHECKING, Any

import trtquant

if TYPE_CHECKING:
    from trtquant.accuracy.result import CheckResult

__all__ = ["assert_matches_eager"]


def assert_matches_eager(model: Any, inputs: Any = (), **options: Any) -> "CheckResult":
    """``trtquant.check`` with the same arguments, raising AssertionError with its summary if it fails."""
    __tracebackhide__ = True
    result = trtquant.check(model, inputs, **options)
    if not result.passed:
        raise AssertionError(f"{result.failures[0]}\n\n{result}")
    return result
