"""The report advises ``requantize`` only where a build that follows the advice fuses the layer."""

import re

import pytest
import torch
from models import Function, exported, linear4bit
from optimum import quanto
from torch import nn
from torch.export import Dim
from zoo import ZOO

import trtquant

X = torch.randn(4, 128).half()
# One for each lowering that decodes, and for each way of treating the input.
FORMATS = [
    "bitsandbytes NF4",
    "quanto int2",
    "quanto int4, int8 activations",
    "torchao int8, groups",
    "comfy-kitchen MXFP8, from_float",
    "ModelOpt FP8",
    "ModelOpt FP8, 2-D blocks",
    "ModelOpt W4A8 AWQ",
    "ModelOpt NVFP4",
    "ModelOpt NVFP4, weights only",
]


def advice(report):
    found = {row.name: re.search(r"requantize=\) to (\w+)", row.note) for row in report.layers}
    return {name: match[1] for name, match in found.items() if match}


def follow(model, x, **options):
    """The layers that got advice, each of which it must fuse."""
    advised = advice(trtquant.lower(model, (x,), **options).report)
    (format,) = set(advised.values())
    report = trtquant.build(model, (x,), requantize=format, self_check=False, **options).report
    assert advised.keys() <= {row.name for row in report.layers if row.fused}
    assert not advice(report)
    return set(advised)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm75", "sm86", "sm89", "sm120"])
def test_the_advice_fuses_every_format(target):
    model = nn.Sequential(
        *(ZOO[name].quantize(nn.Sequential(nn.Linear(128, 128)).half(), X) for name in FORMATS)
    )
    rows = trtquant.inspect(model.eval(), target=target).layers
    decoded = {row.name for row in rows if row.bytes_written}
    assert follow(model, X, target=target, dynamic_shapes=({0: Dim("rows", min=1, max=64)},)) == decoded


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm75", "sm120"])
def test_the_advice_fuses_every_kind_of_layer_that_gets_it(target):
    def forward(m, x):
        y = m.twice(m.twice(x)) + x @ m.outside.weight.t() + m.table(x[:, 0].long().clamp(0, 7))
        return (
            m.narrow(m.small(y)),
            m.odd(m.tied(y)),
            m.convolution(y.view(1, 8, 8, 8)),
            y * m.other.weight.sum(0),
        )

    layers = {name: nn.Linear(128, 128) for name in ("twice", "outside", "other", "tied")}
    layers |= {"small": nn.Linear(128, 8), "narrow": nn.Linear(8, 8), "odd": nn.Linear(128, 7)}
    model = Function(forward, **layers, table=nn.Embedding(8, 128), convolution=nn.Conv2d(8, 8, 1)).half()
    quanto.quantize(model, weights="qfloat8")
    quanto.freeze(model)
    model.tied.weight = model.outside.weight
    assert follow(model, X, target=target) == {"tied", "outside.weight", "small", "narrow"}


def test_an_int8_convolution_gets_no_advice():
    x = torch.randn(1, 16, 8, 8).half()
    model = ZOO["ModelOpt INT8"].quantize(nn.Sequential(nn.Conv2d(16, 16, 3)).half().eval(), x)
    report = trtquant.lower(model, (x,), target="sm120").report
    assert "moves more bytes" in str(report)
    assert "requantize" not in str(report) + str(trtquant.inspect(model, target="sm120"))


def test_a_layer_that_tensorrt_leaves_unfused_gets_no_advice():
    model = ZOO["torchao int8"].quantize(nn.Sequential(nn.Linear(128, 7)).half().eval(), X)
    (row,) = trtquant.build(model, (X,), target="sm120", self_check=False).report.layers
    assert (row.lowering, row.fused, "requantize" in row.note) == ("int8_weight_matmul", False, False)


def test_an_exported_program_gets_no_advice():
    model = nn.Sequential(linear4bit(nn.Linear(128, 128).half())).eval()
    program = exported(trtquant.prepare(model, target="sm120"), X)
    assert advice(trtquant.lower(model, (X,), target="sm120").report)
    assert not advice(trtquant.lower(program, target="sm120").report)


@pytest.mark.parametrize("limit", [{"max_weight_error": 0}, {"exclude": "0"}], ids=str)
def test_a_layer_that_requantize_has_passed_over_gets_no_advice(limit):
    model = nn.Sequential(*(linear4bit(nn.Linear(128, 128).half()) for _ in range(2))).eval()
    report = trtquant.lower(model, (X,), target="sm120", requantize="int8", **limit).report
    assert (report.layers[0].format, advice(report)) == ("nf4", {})
