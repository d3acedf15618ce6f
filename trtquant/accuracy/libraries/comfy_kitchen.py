"""Lets comfy-kitchen's tensors serve as the reference of a check."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from trtquant.accuracy.libraries.target_types import lacks
from trtquant.core.libraries import is_from
from trtquant.core.target import Target


def needs_floats(x: Tensor, weight: Any, target: Target) -> bool:
    """comfy-kitchen's block-scaled matmuls need CUDA, but its quantize and dequantize do not."""
    return _kind(getattr(x, "_layout_cls", "")) in ("NVFP4", "MXFP8") and not x.is_cuda


@contextmanager
def running(target: Target) -> Iterator[None]:
    """Leaves an activation unquantized if the target lacks its type.

    The model's own code calls ``QuantizedTensor.from_float``, so that method is patched. Calls from other
    threads still get the original.
    """
    cls, thread = sys.modules["comfy_kitchen.tensor.base"].QuantizedTensor, threading.get_ident()
    original = vars(cls)["from_float"]

    def from_float(owner: type, /, tensor: Tensor, layout_cls: str, **options: Any) -> Any:
        kind = _kind(layout_cls)
        is_missing = kind and lacks(target, (2, 1) if "4" in kind else (4, 3))
        if threading.get_ident() != thread or not is_missing:
            return original.__func__(owner, tensor, layout_cls, **options)
        result: Any = tensor.detach()
        result.dequantize = tensor.detach
        return result

    cls.from_float = classmethod(from_float)
    try:
        yield
    finally:
        cls.from_float = original


def _kind(layout: str) -> str | None:
    base = sys.modules.get("comfy_kitchen.tensor.base")
    cls = base.LAYOUTS.get(layout, object) if base else object
    for kind in ("NVFP4", "MXFP8", "FP8"):
        if is_from(cls, "comfy_kitchen", f"TensorCore{kind}Layout"):
            return kind
    return None
