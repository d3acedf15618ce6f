"""Model code that quantizes its own input with comfy-kitchen's ``from_float``."""

import pytest
import torch
from models import error, mlp
from zoo import EIGHT_BIT, FP8, INT8, NVFP4, comfy, reference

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


def test_torch_compile_does_not_skip_the_input_quantizer():
    prepared = trtquant.prepare(comfy(FP8, inputs=True)(mlp(dtype=X.dtype), X), target="sm120")
    with pytest.raises(
        trtquant.TrtQuantError, match=r"0: the model's own code reads .* Use trtquant.compile"
    ):
        torch.compile(prepared, backend="eager")(X)


def test_torch_compile_runs_plain_linear_layers():
    model = comfy(FP8)(mlp(dtype=X.dtype), X)
    compiled = torch.compile(trtquant.prepare(model, target="sm120"), backend="eager")
    torch.testing.assert_close(compiled(X), reference(model, X))
