"""The builder's errors name no layer, so trtquant finds the op and its module."""

import pytest
import torch
from models import Function, eager, error, mlp, quantize
from stock_compile import building_for
from torch import nn
from torch.export import Dim

import trtquant
from trtquant.backend import refused_op
from trtquant.backend.torch_trt import trt
from trtquant.converters.lowerings import activations

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).half()
REFUSED = r"\(trtquant.linear.default\): TensorRT could not build the network for sm120"


@pytest.fixture
def model(monkeypatch, request):
    """One layer among six is emitted with FP8 inputs beside an INT4 weight, which the builder refuses."""
    rounded = activations.rounded

    def as_codes(net, x, activation, *rest):
        scale = net.floats(1.0)
        codes = net.add("quantize", rounded(net, x, activation, *rest), scale, trt.fp8)
        return net.dequantize(codes, scale, x.dtype)

    monkeypatch.setattr(activations, "rounded", as_codes)
    monkeypatch.setattr(
        "trtquant.converters.workarounds.mixed_dequantize.as_plain_floats", lambda net, rows: rows
    )
    model = quantize(nn.Sequential(mlp(), mlp(), mlp()), "fp8", X)
    return model, {"requantize": "int4", "include": getattr(request, "param", "1.2")}


@pytest.mark.parametrize("model", ["0.0", "1.2", "2.2"], indirect=True)
@pytest.mark.slow
def test_the_layer_is_named_wherever_it_lies(model):
    model, options = model
    with pytest.raises(trtquant.TrtQuantError, match=rf"^{options['include']} {REFUSED}.*type mismatch"):
        trtquant.build(model, (X,), target="sm120", **options)


def test_compile_names_it_too(model, monkeypatch):
    model, options = model
    with building_for(120, monkeypatch), pytest.raises(trtquant.TrtQuantError, match=rf"^1.2 {REFUSED}"):
        trtquant.compile(model, (X,), **options)


def test_the_search_leaves_the_network_as_it_was(model):
    model, options = model
    lowered, untouched = (trtquant.lower(model, (X,), target="sm120", **options) for _ in range(2))
    with pytest.raises(trtquant.TrtQuantError, match=REFUSED):
        lowered.build()
    assert torch.equal(lowered.simulate(X), untouched.simulate(X))


def test_a_search_that_runs_out_of_time_gives_a_range(model, monkeypatch):
    model, options = model
    monkeypatch.setattr(refused_op, "_SECONDS", 0)
    with pytest.raises(trtquant.TrtQuantError, match=r"^between 0.0 \(.*\) and 2.2 \("):
        trtquant.build(model, (X,), target="sm120", **options)


@pytest.mark.slow
def test_a_row_of_a_flattened_dynamic_axis_into_nf4_names_its_module():
    def pick(m, x):
        v = x[None].expand(2, -1, -1)
        return (nn.functional.gelu(v) + v).flatten(0, 1).select(0, 0)[None]

    model = quantize(nn.Sequential(mlp(), Function(pick), nn.Linear(64, 64).half()), "nf4")
    lowered = trtquant.lower(model, (X,), dynamic_shapes=({0: Dim("rows", min=1, max=8)},), target="sm120")
    assert error(lowered.simulate(X), eager(model, X)) < 0.012
    with pytest.raises(trtquant.TrtQuantError, match=rf"^2 {REFUSED}"):
        lowered.build()
