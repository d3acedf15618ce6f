"""An input quantizer that saw only zeros has no range."""

import pytest
import torch
from models import eager, eager_weight_only, error
from torch import nn
from zoo import ZOO

import trtquant


def lowered_after_zeros(name):
    x, model = 3 * torch.randn(16, 64).half(), nn.Sequential(nn.Linear(64, 64, bias=False)).half().eval()
    ZOO[name].quantize(model, x * 0)
    return x, model, trtquant.lower(model, (x,), target="sm120")


def test_fp8_computes_what_modelopt_does():
    x, model, lowered = lowered_after_zeros(name := "ModelOpt FP8")
    assert lowered.report.layers[0].exact
    assert error(lowered.simulate(x), eager(model, x)) < ZOO[name].limit


@pytest.mark.parametrize("name", ["ModelOpt INT8", "ModelOpt NVFP4"])
def test_other_formats_stay_fused_and_do_not_clip_their_input(name):
    x, model, lowered = lowered_after_zeros(name)
    (row,) = lowered.build(self_check=False).report.layers
    assert (row.fused, row.exact) == (True, False)
    assert error(lowered.simulate(x), eager_weight_only(model, x)) < ZOO[name].limit
