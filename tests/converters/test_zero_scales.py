"""TensorRT requires positive scales, and libraries leave a scale of 0 under a row or a block of zeros."""

import onnx
import pytest
import torch
from models import Function, error
from onnx_tools import parsed_and_simulated
from torch import nn
from zoo import ZOO, reference

import trtquant
from trtquant.formats import constructors
from trtquant.formats.zero_scales import with_positive_scales
from trtquant.network.layers import Network, in_order
from trtquant.network.simulator import simulate

QUICK = ("bitsandbytes LLM.int8", "quanto int8", "quanto int4", "quanto float8", "comfy-kitchen NVFP4")
SLOW = (
    "bitsandbytes LLM.int8, threshold 0",
    "quanto int8, int8 activations",
    "quanto int4, TinyGemm",
    "comfy-kitchen MXFP8",
    "comfy-kitchen NVFP4, from_float with a scale",
    "comfy-kitchen INT8, rotated",
    "torchao int8",
    "torchao float8",
    "ModelOpt FP8, 2-D blocks",
    "ModelOpt INT4 AWQ",
    "ModelOpt NVFP4",
)


def least_constant_scale(lowered):
    """Of all quantize and dequantize layers, also where other layers compute it from constants."""
    network, least = lowered._layers, []
    for scale in (layer.inputs[1] for layer in network.layers if layer.kind in ("QUANTIZE", "DEQUANTIZE")):
        layers = in_order(network.layers, [scale])
        if scale.dtype != "E8M0" and not any(v in network.inputs for layer in layers for v in layer.inputs):
            least.append(simulate(Network((), (scale,), layers, network.owner), {})[scale.name].min().item())
    return min(least, default=1)


def with_zeros(name):
    layer = nn.Linear(256, 256).to(ZOO[name].dtype)
    layer.weight.data[3], layer.weight.data[128:, :128] = 0, 0
    x = torch.randn(32, 256).to(ZOO[name].dtype)
    return ZOO[name].quantize(nn.Sequential(layer), x), x


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_rows_and_blocks_of_zeros(name, tmp_path):
    model, x = with_zeros(name)
    lowered = trtquant.lower(model, (x,), target="sm120")
    assert least_constant_scale(lowered) > 0
    actual, expected = lowered.simulate(x), reference(model, x)
    known = expected.isfinite().all(0)  # Some libraries divide by their scale of 0.
    assert actual.isfinite().all()
    assert error(actual[:, known], expected[:, known]) < ZOO[name].limit

    trtquant.export_onnx(model, (x,), tmp_path / "model.onnx", target="sm120")
    onnx.checker.check_model(tmp_path / "model.onnx")
    assert error(parsed_and_simulated(tmp_path / "model.onnx", x)[0], actual) < 0.002


@pytest.mark.parametrize(
    "options", [{"prefer": "speed"}, {"requantize": "nvfp4"}, {"requantize": "int4"}], ids=str
)
def test_whatever_the_options(options):
    model, x = with_zeros("bitsandbytes NF4")
    lowered = trtquant.lower(model, (x,), target="sm120", **options)
    assert lowered.build().report.layers[0].fused
    assert least_constant_scale(lowered) > 0
    assert torch.equal(lowered.simulate(x)[:, 3], model[0].bias[3].expand(32))


@pytest.mark.parametrize("name", ["comfy-kitchen FP8", "comfy-kitchen INT8", "quanto int4"])
def test_a_weight_of_zeros_under_one_scale(name):
    layer, x = nn.Linear(64, 64).half(), torch.randn(4, 64).half()
    nn.init.zeros_(layer.weight)
    bias = layer.bias.detach()
    lowered = trtquant.lower(ZOO[name].quantize(nn.Sequential(layer), x), (x,), target="sm120")
    assert least_constant_scale(lowered) > 0
    assert torch.equal(lowered.simulate(x), bias.expand(4, 64))


def test_the_padding_row_of_a_tied_embedding():
    head, ids = nn.Linear(64, 32, bias=False).half(), torch.arange(4)
    head.weight.data[0] = 0
    model = Function(lambda m, ids: m.head(nn.functional.embedding(ids, m.head.weight)), head=head)
    weight = ZOO["quanto int8"].quantize(model, ids).head.weight.dequantize()
    lowered = trtquant.lower(model, (ids,), target="sm120")
    assert least_constant_scale(lowered) > 0
    assert error(lowered.simulate(ids), weight[ids] @ weight.t()) < 0.002


def test_codes_under_a_scale_of_zero_become_zeros_in_a_copy():
    codes, scales = torch.full((2, 8), 5, dtype=torch.int8), torch.tensor([[0.5], [0.0]])
    weight = with_positive_scales(constructors.eight_bit(codes, scales))
    assert (weight.scales > 0).all()
    assert torch.equal(weight.decode(), codes * scales)
    assert (codes == 5).all()
