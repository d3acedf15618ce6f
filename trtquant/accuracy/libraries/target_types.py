"""Which quantized types a target GPU lacks. The reference leaves those inputs unquantized too."""

import torch

from trtquant.core.target import Target


def lacks(target: Target, kind: object) -> bool:
    """Whether the target has no such type. ``kind`` is a dtype, or a float's exponent and mantissa bits."""
    return (
        kind in ((5, 2), torch.float8_e5m2, torch.float8_e4m3fnuz)
        or (kind in ((4, 3), torch.float8_e4m3fn) and not target.has_fp8)
        or (kind == (2, 1) and not target.has_fp4)
    )
