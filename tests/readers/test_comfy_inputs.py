"""Model code that quantizes its own input with comfy-kitchen's ``from_float``."""

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from models import Function, error, mlp
from torch import nn
from zoo import EIGHT_BIT, FP8, INT8, NVFP4, WEIGHT_ONLY, comfy, comfy_tensor, reference

import trtquant

X = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def with_input_scale(layout, shape):
    model = comfy(layout, inputs=True)(mlp(dtype=X.dtype), X)
    model[0].input_scale = torch.linspace(0.03, 0.1, torch.Size(shape).numel()).view(shape)
    return model


@pytest.mark.parametrize(("layout", "shape"), [(FP8, (1, 1, 1)), (INT8, (1, 1, 1)), (NVFP4, (8, 1))])
def test_a_scale_that_does_not_fit_the_input(layout, shape):
    with pytest.raises(
        trtquant.TrtQuantError, match=r"0: from_float got a scale of shape .* Give it a scalar"
    ):
        trtquant.lower(with_input_scale(layout, shape), (X,), target="sm120")


def test_a_scale_with_the_rank_of_the_input():
    model = with_input_scale(FP8, (1, 1))
    assert error(trtquant.lower(model, (X,), target="sm120").simulate(X), reference(model, X)) < EIGHT_BIT


def compiled(model, **options):
    torch._dynamo.reset()
    return torch.compile(trtquant.prepare(model, target="sm120"), backend="eager", **options)


@pytest.mark.parametrize("scale", [None, 0.03, torch.tensor(0.03)], ids=str)
def test_torch_compile_quantizes_the_input(scale):
    model = comfy(FP8, inputs=True)(mlp(dtype=X.dtype), X)
    model[0].input_scale = scale
    assert error(compiled(model, fullgraph=True)(X), reference(model, X)) < 1e-5
    assert error(reference(model, X, quantized_inputs=False), reference(model, X)) > 0.01


def casting(m, x):
    """Casts the weight, and has a flag that keeps the input in full precision."""
    weight = m.weight.to(dtype=x.dtype, device=x.device, non_blocking=True, copy=False)
    if m.breaks:
        torch._dynamo.graph_break()
    if m.full_precision:
        return nn.functional.linear(x, weight.dequantize())
    if isinstance(weight, QuantizedTensor) and weight._layout_cls == FP8:
        x = QuantizedTensor.from_float(x, FP8, scale=m.input_scale)
    return nn.functional.linear(x, weight)


@pytest.mark.slow
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("layout", [FP8, INT8])
def test_torch_compile_follows_the_attributes_of_a_layer(layout, breaks):
    weight = nn.Parameter(comfy_tensor(torch.randn(64, 64), layout), requires_grad=False)
    model = Function(casting, weight=weight, breaks=breaks, full_precision=False, input_scale=0.01)
    fast = compiled(model, fullgraph=not breaks)
    for name, value in [("input_scale", 0.01), ("input_scale", 0.003), ("full_precision", True)]:
        for module in (model, fast._orig_mod):
            setattr(module, name, value)
        assert error(fast(X), reference(model, X)) < 1e-5


def test_torch_compile_dequantizes_an_input_to_its_own_dtype():
    def forward(m, x):
        return m.layer(x) + QuantizedTensor.from_float(x, FP8).dequantize()

    model, x = Function(forward, layer=comfy(FP8)(mlp(), X)), X.half()
    assert error(compiled(model, fullgraph=True)(x), reference(model, x)) < WEIGHT_ONLY


def test_other_code_gets_the_library_s_own_from_float():
    prepared = trtquant.prepare(comfy(FP8, inputs=True)(mlp(dtype=X.dtype), X), target="sm120")
    with pytest.raises(RuntimeError):
        prepared(X[:, :32])
    assert type(QuantizedTensor.from_float(X, FP8)) is QuantizedTensor


def test_torch_compile_runs_plain_linear_layers():
    model = comfy(FP8)(mlp(dtype=X.dtype), X)
    compiled = torch.compile(trtquant.prepare(model, target="sm120"), backend="eager")
    torch.testing.assert_close(compiled(X), reference(model, X))
