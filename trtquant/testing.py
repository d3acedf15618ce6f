"""An assertion for your own test suite, which checks a quantized model with or without a GPU."""

from typing import TYPE_CHECKING, Any

import trtquant

if TYPE_CHECKING:
    from trtquant.accuracy.result import CheckResult

__all__ = ["assert_matches_eager"]


def assert_matches_eager(model: Any, inputs: Any = (), **options: Any) -> "CheckResult":
    """Runs ``trtquant.check`` with the same arguments, and returns its result.

    If the check fails, this raises AssertionError with the first failure and the result's summary.
    """
    __tracebackhide__ = True
    result = trtquant.check(model, inputs, **options)
    if not result.passed:
        raise AssertionError(f"{result.failures[0]}\n\n{result}")
    return result
