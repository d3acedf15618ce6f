"""The shortcuts by which a weight's values are validated refuse exactly what is NaN or infinite."""

import pytest
import torch
from safetensors.torch import save_file

import trtquant
from trtquant.core.tensor_files import open_checkpoint
from trtquant.formats.constructors import eight_bit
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


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_an_fp8_code_that_is_nan(nan, is_mapped, tmp_path):
    codes = torch.tensor([[0x7E, 0xFE], [0x01, nan]], dtype=torch.uint8).view(torch.float8_e4m3fn)
    if is_mapped:
        save_file({"codes": codes}, tmp_path / "file")
        codes = open_checkpoint(tmp_path / "file").tensors["codes"]
    with pytest.raises(trtquant.TrtQuantError, match="a code of this fp8 weight is NaN"):
        eight_bit(codes, torch.ones(2, 1)).checked()
    mended = eight_bit(codes, torch.tensor([[1.0], [0.0]])).checked()
    assert mended.decode().tolist() == [[448, -448], [0, 0]]
