"""No float16 intermediate overflows where the layer's result does not."""

import pytest
import torch
from models import error
from saved import ONLY_IN_FILES, empty_like
from torch import nn
from torch.export import Dim
from zoo import WEIGHT_ONLY, ZOO, reference

import trtquant

TOKENS = ({1: Dim("tokens", min=1, max=16)},)


def with_outliers():
    """A large activation meets an ordinary weight, whose group is widened by a large one."""
    layer, x = nn.Linear(256, 64).half(), torch.randn(2, 4, 256).half()
    layer.weight.data[:, 1], x[0, 0, 0] = 8, 2e4
    return nn.Sequential(layer), x


def assert_right_and_fused(model, x, expected, limit=WEIGHT_ONLY, **options):
    assert expected.isfinite().all()
    lowered = trtquant.lower(model, (x,), dynamic_shapes=TOKENS, target="sm120", **options)
    (row,) = (row for row in lowered.build().report.layers if row.weights)
    assert row.fused == row.lowering.endswith("_matmul")
    actual = lowered.simulate(x)
    assert error(actual, expected) < limit
    assert error(actual[1], expected[1]) < limit  # The other rows keep their precision.
    return row


@pytest.mark.parametrize("name", ["quanto int4", "quanto int4, integer shifts", "quanto int2"])
def test_offsets_that_cancel_the_product(name):
    model, x = with_outliers()
    model[0].weight.data[:, 0] = 0.6 if "int4" in name else 2.7
    model = ZOO[name].quantize(model, x)
    assert assert_right_and_fused(model, x, reference(model, x), prefer="speed").fused


@pytest.mark.parametrize("name", ["GPTQ, 4 bits", "AWQ", "compressed-tensors W4A16_ASYM"])
def test_zero_points_that_cancel_the_product(name, tmp_path):
    model, x = with_outliers()
    model[0].weight.data[:, 0] = 0.6
    empty, source = empty_like(model), ONLY_IN_FILES[name].quantize(model, x, tmp_path)
    assert assert_right_and_fused(trtquant.load(tmp_path, into=empty), x, reference(source, x)).fused


def test_planes_that_cancel_each_other():
    model, x = with_outliers()
    model[0].weight.data[:, :2], x[0, 0, 0] = torch.tensor([0.0796 * 16, 16]), 5e4
    model = ZOO["bitsandbytes NF4"].quantize(model, x)
    assert assert_right_and_fused(model, x, reference(model, x), prefer="speed").fused


@pytest.mark.parametrize(
    "name",
    [
        "bitsandbytes NF4",
        "ModelOpt INT8, weights only",
        "ModelOpt FP8",
        "ModelOpt FP8, per token",
        "ModelOpt NVFP4",
    ],
)
@pytest.mark.slow
def test_a_bias_that_cancels_the_product(name):
    layer, x = nn.Linear(256, 64).half(), torch.full((2, 4, 256), 300.0).half()
    layer.weight.data.fill_(1)
    layer.bias.data.fill_(-4e4)
    model = ZOO[name].quantize(nn.Sequential(layer), x)
    assert_right_and_fused(model, x, reference(model, x))
