"""Lets torchao's tensors serve as the reference of a check."""

from typing import Any

from torch import Tensor

from trtquant.core.libraries import is_from
from trtquant.core.target import Target


def needs_floats(x: Tensor, weight: Any, target: Target) -> bool:
    return is_from(weight, "torchao", "Float8Tensor") and not target.has_fp8
