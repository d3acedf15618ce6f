"""Lets ModelOpt's quantizers serve as the reference of a check."""

import copy
import functools
from typing import Any

from trtquant.accuracy.libraries.target_types import lacks
from trtquant.accuracy.modelopt_in_pytorch import static_nvfp4
from trtquant.core.libraries import is_from
from trtquant.core.target import Target


def adjust(name: str, quantizer: Any, target: Target) -> None:
    """Disables an activation quantizer whose type the target lacks, and runs static NVFP4 without Triton.

    If a weight has several quantizers in sequence, all but the first are treated as activation quantizers.
    """
    if not is_from(quantizer, "modelopt", "TensorQuantizer"):
        return
    quantizer._calibrator = copy.copy(quantizer._calibrator)
    amax = getattr(quantizer, "global_amax", None)
    if not name.endswith(("weight_quantizer", "weight_quantizer.0")):
        if lacks(target, quantizer.num_bits):
            quantizer.disable()
    elif quantizer.is_enabled and amax is not None:
        quantizer.forward = functools.partial(static_nvfp4, quantizer)
