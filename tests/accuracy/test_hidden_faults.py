"""Faults that a sum over a whole output hides, judged by the outputs alone, as a GPU's engine is."""

import dataclasses

import pytest
import torch
from models import Function, mlp, quantize
from torch import nn
from torch.export import Dim
from zoo import ZOO

import trtquant
from trtquant.accuracy import reference
from trtquant.manifest.float_comparison import FloatComparison

X = torch.randn(4, 8, 64, generator=torch.Generator().manual_seed(0)).half()


def check(model, x=X, **options):
    return trtquant.check(model, (x,), target="sm120", **options)


@pytest.fixture
def both(monkeypatch):
    """Checks the right network, and then one with the same layers and the wrong forward."""

    def run(right, wrong, x=X, format="nf4", **options):
        model = Function(right, net=quantize(mlp(dtype=x.dtype), format, x))
        assert check(model, x, **options).failures == ()
        make = reference.make
        monkeypatch.setattr(reference, "make", lambda _, *rest: make(model, *rest))
        result = check(Function(wrong, net=model.net), x, **options)
        assert all(layer.passed for layer in result.layers)
        return result

    return run


@pytest.mark.parametrize("format", ["nf4", pytest.param("nvfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "place", [(0, 0, 0), (0, 0), (..., 5), (slice(3),)], ids=["value", "row", "channel", "most samples"]
)
def test_a_huge_activation_does_not_hide_a_lost_branch(both, place, format):
    huge = torch.zeros_like(X)
    huge[place] = 1e4
    result = both(lambda m, x: x + huge + 2 * m.net(x), lambda m, x: x + huge + 0 * m.net(x), format=format)
    assert result.outputs[0].relative_l2 < 0.002
    assert "sample_error is" in result.failures[0]


@pytest.mark.parametrize("logits", [True, False])
def test_masked_values_do_not_hide_the_rest(both, logits):
    masked = torch.arange(64) < 40
    result = both(
        lambda m, x: m.net(x).masked_fill(masked, -1e4),
        lambda m, x: (-m.net(x)).masked_fill(masked, -1e4),
        logits=logits,
    )
    assert "row_error is" in result.failures[0]


def test_a_mask_that_a_module_returns_gets_no_noise():
    def forward(m, x):
        return (m.net(x) + (1 - m.pool((x > 0).to(x.dtype))) * -1e4).softmax(-1)

    result = check(Function(forward, net=quantize(mlp(), "nf4"), pool=nn.MaxPool1d(1)))
    assert result.passed
    assert result.limits["relative_l2"] < 0.01


@pytest.mark.parametrize(
    ("place", "figure"), [((2,), "sample_error"), ((2, 3), "row_error"), ((..., 7), "channel_error")]
)
def test_one_quiet_part_that_is_a_tenth_too_large(both, place, figure):
    sizes, fault = torch.tensor([100, 100, 1, 100]).half()[:, None, None], torch.ones_like(X)
    fault[place] = 1.1
    result = both(lambda m, x: m.net(x) * sizes, lambda m, x: m.net(x) * sizes * fault)
    assert f"{figure} is" in result.failures[0]


def test_one_wrong_call_of_four_is_named(both):
    def wrong(m, x):
        return m.net(x) * torch.where(x.abs().max() < 10, 1.1, 1.0).half()

    samples = [{"inputs_0": x[None] * size} for x, size in zip(X, (100, 100, 1, 100), strict=True)]
    result = both(lambda m, x: m.net(x), wrong, X[:1], samples=samples)
    assert result.outputs[0].relative_l2 < 0.002
    assert [failure.partition(":")[0] for failure in result.failures] == ["Output output0 (sample 2)"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_logits_near_minus_100_are_judged_as_probabilities(both, dtype):
    result = both(lambda m, x: 4 * m.net(x) - 100, lambda m, x: -4 * m.net(x) - 100, X.to(dtype), logits=True)
    assert (result.outputs[0].top1 < 0.05, result.outputs[0].relative_l2 < 0.02) == (True, True)
    assert "kl is" in result.failures[0]


@pytest.mark.slow
def test_a_bias_far_under_the_noise_shows_as_drift(both):
    x = torch.randn(8, 128, 64).bfloat16()
    result = both(lambda m, x: m.net(x), lambda m, x: m.net(x) + 0.004, x, "nvfp4")
    assert result.outputs[0].relative_l2 < result.outputs[0].noise
    assert "drift is" in result.failures[0]


def test_a_quarter_of_the_labels_are_wrong(both):
    shift = (torch.arange(4) == 2).long()[:, None]
    result = both(lambda m, x: m.net(x).argmax(-1), lambda m, x: m.net(x).argmax(-1) + shift)
    assert "equal is 0.75" in result.failures[0]


def test_a_given_limit_is_not_undercut_by_the_measured_ones(both):
    assert both(lambda m, x: m.net(x), lambda m, x: m.net(x) * 1.1, limits={"relative_l2": 0.2}).passed


def test_an_output_that_is_all_noise_was_not_compared():
    model = Function(lambda m, x: (m.net(x).float() * 1e5).sin(), net=quantize(mlp(), "nf4"))
    assert "outputs of zeros would pass" in check(model).failures[0]


def test_a_shape_that_the_engine_takes_and_the_model_does_not():
    model = Function(lambda m, x: m.net(x) + m.table(torch.arange(x.shape[1])), net=quantize(mlp(), "nf4"))
    model.table = nn.Embedding(8, 64).half()
    with pytest.raises(trtquant.TrtQuantError, match=r'fails on "largest".*narrow its range'):
        check(model.eval(), dynamic_shapes=(({1: Dim("n", min=2, max=16)},),))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("ModelOpt NVFP4", {}),
        ("ModelOpt INT8", {}),
        ("torchao float8, dynamic", {"reference": "dequantized"}),
        ("bitsandbytes NF4", {"requantize": "fp8"}),
    ],
)
def test_a_right_model_passes_on_many_single_tokens(format, options):
    x = torch.randn(100, 1, 64).bfloat16()
    model = ZOO[format].quantize(nn.Sequential(*mlp(), nn.Linear(64, 2)).bfloat16().eval(), x[:, 0])
    assert check(model, x[0], samples={"input": x}, logits=True, **options).failures == ()


def test_a_right_network_passes_where_the_librarys_kernel_loses_more_than_last_bits():
    """quanto multiplies its two scales in float16, where so small a product has few bits."""
    torch.manual_seed(2)
    x = (torch.randn(4, 64, 256) * 0.05).half()
    result = check(ZOO["quanto int8, int8 activations"].quantize(mlp(256)[:1], x), x)
    assert (result.passed, result.reference) == (True, "dequantized")
    assert "eager is far from the library's own dequantized weights" in result.notes[0]


def test_an_integer_weight_on_a_tie_takes_modelopts_code():
    """Half of a row's largest value is exactly between two codes."""
    layer, x = nn.Linear(64, 64, bias=False), torch.eye(64)
    layer.weight.data = (torch.rand(64, 1) + 0.5) * torch.where(x > 0, 1.0, 0.5)
    model = ZOO["ModelOpt INT8, weights only"].quantize(nn.Sequential(layer).eval(), x)
    assert check(model, x, limits={"max_error": 1e-5}).failures == ()


def test_the_page_starts_with_what_quantizing_cost(tmp_path, monkeypatch):
    monkeypatch.setattr(FloatComparison, "lines", lambda _: ["It lost <much>."])
    cost = object.__new__(FloatComparison)
    dataclasses.replace(check(quantize(mlp(), "nf4")), against_float=cost).save_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert page.index("It lost &lt;much&gt;.") < page.index("Checked the")
