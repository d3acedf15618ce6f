"""transformers' real classes, small and with random weights, quantized as ``--quantize`` does it."""

import pytest
import torch
from architectures import MODELS
from models import LIMITS, eager, error
from torch.export import Dim

import trtquant
from trtquant.recipes.calibration_data import Data
from trtquant.recipes.quantize import Quantization


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8", "nf4"])
@pytest.mark.parametrize("name", MODELS)
def test_dynamic_fused_and_close_to_eager(name, recipe):
    x = torch.randn(3, 3, 64, 64).half() if name == "vit" else torch.randint(3, 100, (3, 9))
    sizes = {0: Dim("batch", min=1, max=4)} | ({} if name == "vit" else {1: Dim("length", min=1, max=32)})
    model = Quantization(recipe).apply(MODELS[name]().half().eval(), Data.of_call(x))
    lowered = trtquant.lower(model, (x,), dynamic_shapes=(sizes,), target="sm120")

    linear = [row for row in lowered.build().report.layers if row.weights and "patch" not in row.name]
    assert len(linear) >= 4
    assert {row.fused for row in linear} == {recipe != "nf4"}
    actual, expected = lowered.simulate(x[:2]), eager(model, x[:2])
    assert error(actual.last_hidden_state, expected.last_hidden_state) < LIMITS[recipe]
