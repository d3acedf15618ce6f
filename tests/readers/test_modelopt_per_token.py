"""ModelOpt's per-token quantizer turns "the last axis" into a list of axes on its first call."""

import copy

import modelopt.torch.quantization as mtq
import pytest
import torch
from models import Function, eager, error
from torch import nn
from torch.export import Dim

import trtquant

SHAPES = {1: (64,), 2: (6, 64), 3: (2, 6, 64), 4: (2, 3, 6, 64)}
# In float32 only a value between two codes can differ. Scales along other axes are 3% off.
LIMIT = 0.003


def per_token(function=lambda m, x: m.fc(x), **input_quantizer):
    model = mtq.quantize(
        Function(function, fc=nn.Linear(64, 64)), copy.deepcopy(mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG)
    )
    model.fc.input_quantizer.set_from_attribute_config(input_quantizer)
    return model


def assert_as_eager(model, x, **options):
    lowered = trtquant.lower(model, (x,), target="sm120", **options)
    assert error(lowered.simulate(x), eager(model, x)) < LIMIT
    assert all(row.exact for row in lowered.report.layers)
    return lowered


@pytest.mark.parametrize(("first", "rank"), [(3, 3), (3, 2), (3, 4), (2, 3), (2, 4), (1, 3), (4, 3), (2, 1)])
def test_a_call_at_another_rank(first, rank):
    model, x = per_token(), torch.randn(SHAPES[rank])
    eager(model, torch.randn(SHAPES[first]))
    assert_as_eager(model, x)
    assert error(eager(trtquant.prepare(model, target="sm120"), x), eager(model, x)) < LIMIT


def test_it_stays_fused_with_dynamic_shapes():
    model, x = per_token(), torch.randn(SHAPES[3])
    eager(model, torch.randn(SHAPES[2]))
    sizes = {0: Dim("batch", min=1, max=4), 1: Dim("tokens", min=1, max=8)}
    lowered = assert_as_eager(model, x, dynamic_shapes=((sizes,),))
    assert lowered.build().report.layers[0].fused
    assert error(lowered.simulate(x[:1, :3]), eager(model, x[:1, :3])) < LIMIT


def test_a_first_call_that_is_yet_to_come():
    assert_as_eager(per_token(lambda m, x: m.fc(x[0]) + m.fc(x)), torch.randn(SHAPES[3]))


@pytest.mark.parametrize("axes", [{2: None}, {-2: None}, {-1: None, -2: None}], ids=str)
def test_other_axes_before_a_first_call(axes):
    assert_as_eager(per_token(block_sizes=axes | {"type": "dynamic"}), torch.randn(SHAPES[3]))
