"""Nested scales are validated by a bound. Exactly those that decode to NaN or infinity must be refused."""

import pytest
import torch

import trtquant
from trtquant.readers import bitsandbytes_layout as layout

HUGE = 3e38


def weight(*, entry=1.0, code=255, scale=1.0, offset=0.0):
    """Its last scale is ``table[code] * scale + offset``, and the table's last value is ``entry``."""
    table = torch.cat([torch.linspace(-1, 1, 255), torch.tensor([entry])])
    codes = torch.tensor([127, 127, 127, code], dtype=torch.uint8)
    scales = layout.blockwise(codes, torch.tensor([1.0, scale]), table, 2, offset)
    return layout.four_bit("nf4", (4, 64), torch.zeros(128, dtype=torch.uint8), 64, scales, torch.ones(16))


@pytest.mark.parametrize(
    "parts",
    [
        {"entry": torch.nan},
        {"scale": torch.nan},
        {"scale": -torch.inf},
        {"offset": torch.inf},
        {"entry": -2.0, "scale": HUGE},
        {"scale": -HUGE, "offset": -HUGE},
    ],
    ids=str,
)
def test_a_scale_that_is_not_finite_is_refused(parts):
    with pytest.raises(trtquant.TrtQuantError, match="a scale of this nf4 weight is NaN or infinite"):
        weight(**parts).checked()


@pytest.mark.parametrize(
    "parts", [{"entry": torch.nan, "code": 0}, {"scale": HUGE, "offset": -HUGE}], ids=str
)
def test_finite_scales_are_taken_although_their_bound_is_not_finite(parts):
    assert weight(**parts).checked().decode().isfinite().all()
