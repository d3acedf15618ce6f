"""Whole models through the real builder: size, fusion and accuracy."""

import logging
import re

import pytest
import torch
from models import (
    FORMATS,
    LIMITS,
    Function,
    eager,
    eager_weight_only,
    error,
    exported,
    mlp,
    quantize,
    tiny_llama,
)
from torch import nn
from torch.export import Dim

import trtquant

BATCH, LENGTH = Dim("batch", min=1, max=8), Dim("length", min=1, max=64)


def packed_bytes(model, format):
    """What the source's own checkpoint takes for the two layers."""
    if format.startswith("nf4"):
        return sum(tensor.nbytes for name, tensor in model.state_dict().items() if "weight" in name)
    return 2 * 1024 * 1024 * {"nvfp4": 4.5, "fp8": 8}[format] / 8


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("target", ["sm120", "sm89"])
@pytest.mark.parametrize(
    ("dynamic", "shapes"),
    [
        (None, [(2, 8)]),
        (({0: BATCH, 1: LENGTH},), [(2, 8), (1, 1), (8, 64)]),
        (({1: LENGTH},), [(1, 8), (1, 1)]),
    ],
    ids=["static", "dynamic", "one sequence"],
)
def test_mlp_stays_packed_and_matches_its_source(format, target, dynamic, shapes):
    x = torch.randn(*shapes[0], 1024).half()
    model = quantize(mlp(1024), format, x)
    lowered = trtquant.lower(model, (x,), target=target, dynamic_shapes=dynamic)
    engine = lowered.build()

    assert len(engine.plan) == engine.report.plan_bytes <= 1.05 * packed_bytes(model, format) + 768 * 1024
    loses_inputs = (format, target) == ("nvfp4", "sm89")
    for layer in engine.report.layers:
        assert layer.exact is not loses_inputs
        assert layer.fused is (format == "fp8" or (format, target) == ("nvfp4", "sm120"))
        assert layer.bits_per_weight == pytest.approx(packed_bytes(model, format) / 2**18, rel=0.001)
    reference, limit = (eager_weight_only, "weight-only") if loses_inputs else (eager, format)
    for shape in shapes:
        x = torch.randn(*shape, 1024).half()
        assert error(lowered.simulate(x), reference(model, x)) < LIMITS[limit]


@pytest.mark.parametrize(
    ("format", "target", "operand"),
    [("nvfp4", "sm120", "FP4E2M1"), ("fp8", "sm120", "FP8"), ("fp8", "sm89", "FP8")],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_builders_log_shows_one_narrow_matmul(format, target, operand, dtype, caplog):
    x = torch.randn(16, 256).to(dtype)
    model = quantize(nn.Sequential(nn.Linear(256, 256, dtype=dtype)), format, x)
    with caplog.at_level(logging.DEBUG, "trtquant.tensorrt"):
        report = trtquant.build(model, (x,), target=target).report

    (matmul,) = re.findall(
        r"LayerType: (?:gemm|runtime_fusion), Inputs: (.*)Constants: (.*)Outputs", caplog.text
    )
    assert all(f"Datatype: {operand}" in side for side in matmul)
    assert f"Total Activation Memory: {report.scratch_bytes} bytes" in caplog.text
    assert report.kernels == len(re.findall(r"LayerType: (?:gemm|runtime_fusion|kgen)", caplog.text))


@pytest.mark.parametrize("target", ["h100", "sm89"])
def test_without_fp4_the_report_says_what_became_of_the_inputs(target):
    x = torch.randn(4, 64).half()
    model = quantize(mlp(), "nvfp4", x)
    lowered = trtquant.lower(model, (x,), target=target)

    for layer in lowered.report.layers:
        assert (layer.lowering, layer.exact, layer.input_format) == ("lookup", False, None)
        assert "no FP4, so the NVFP4 activation quantization is left out" in layer.note
        assert "lacks" in layer.declined["fp4_matmul"]
    assert error(lowered.simulate(x), eager_weight_only(model, x)) < LIMITS["weight-only"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(64,), (1, 64), (1, 5, 64), (3, 5, 64), (2, 3, 5, 64), (2, 2, 3, 2, 64)])
@pytest.mark.slow
def test_any_rank(format, shape):
    x = torch.randn(shape).bfloat16()
    model = quantize(mlp(dtype=torch.bfloat16), format, x)
    dynamic = {axis: Dim(f"d{axis}", min=1, max=9) for axis, size in enumerate(shape[:-1]) if size > 1}
    lowered = trtquant.lower(model, (x,), target="sm120", dynamic_shapes=(dynamic,))

    assert [layer.fused for layer in lowered.build().report.layers] == [format in ("nvfp4", "fp8")] * 2
    x = torch.randn([size + (axis in dynamic) for axis, size in enumerate(shape)]).bfloat16()
    assert error(lowered.simulate(x), eager(model, x)) < LIMITS[format]


@pytest.mark.parametrize(
    ("format", "target", "export_first"),
    [(format, "sm120", False) for format in FORMATS]
    + [("nvfp4", "sm89", False), ("nvfp4", "sm120", True), ("nvfp4", "sm89", True), ("fp8", "sm89", True)],
)
@pytest.mark.slow
def test_a_layer_called_twice_is_stored_once(format, target, export_first):
    x = torch.randn(8, 1024).half()
    model = Function(lambda m, x: m.fc(m.fc(x).relu()) + m.fc(x.abs()), fc=nn.Linear(1024, 1024).half())
    model = quantize(model, format, x)
    lowered = trtquant.lower(exported(model, x) if export_first else model, (x,), target=target)
    report = lowered.build().report

    (layer,) = report.layers
    assert layer.name == "fc"
    assert report.weight_bytes < 1.2 * layer.bits_per_weight * 2**17
    reference = eager if layer.exact else eager_weight_only
    assert error(lowered.simulate(x), reference(model, x)) < LIMITS[format if layer.exact else "weight-only"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_of_zeros(format):
    x = torch.randn(4, 64).half()
    model = mlp()
    nn.init.zeros_(model[0].weight)
    nn.init.zeros_(model[0].bias)
    lowered = trtquant.lower(quantize(model, format, x), (x,), target="sm120")

    assert lowered.build().plan
    assert torch.equal(lowered.simulate(x), model[2].bias.expand(4, 64))
    assert ("only zeros" in lowered.report.layers[1].note) == (format in ("nvfp4", "fp8"))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "fp8", "nf4-nested"])
def test_a_language_model_with_padding_and_dynamic_shapes(format):
    ids = torch.randint(300, (2, 12))
    model = quantize(tiny_llama(torch.float32), format, ids)
    mask, sizes = torch.ones_like(ids), {0: BATCH, 1: LENGTH}
    lowered = trtquant.lower(
        model,
        (ids,),
        kwargs={"attention_mask": mask},
        dynamic_shapes={"input_ids": sizes, "attention_mask": sizes},
        target="sm120",
    )

    assert [layer.fused for layer in lowered.build().report.layers] == [format != "nf4-nested"] * 14
    mask[0, :5] = 0
    for rows, columns in [(slice(2), slice(12)), (slice(1, 2), slice(1))]:
        part = {"input_ids": ids[rows, columns], "attention_mask": mask[rows, columns]}
        actual, expected = lowered.simulate(**part), eager(model, **part, use_cache=False)
        seen = part["attention_mask"].bool()
        assert type(actual) is type(expected)
        assert error(actual.logits[seen], expected.logits[seen]) < LIMITS[format]


@pytest.mark.slow
def test_scratch_does_not_grow_with_depth_behind_a_cumsum():
    def scratch(depth):
        layers = nn.Sequential(*(nn.Linear(1024, 1024).half() for _ in range(depth)))
        model = quantize(Function(lambda m, x: m.layers(x.cumsum(0)), layers=layers), "nf4")
        x = torch.randn(4, 1024).half()
        return trtquant.build(
            model, (x,), dynamic_shapes=(({0: BATCH},),), target="sm120"
        ).report.scratch_bytes

    assert scratch(8) < scratch(2) + 2 * 1024 * 1024


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("after", ["split into heads", "transposed"])
@pytest.mark.slow
def test_fusion_survives_what_follows_the_layer(format, after):
    def attend(y):
        heads = (part.unflatten(-1, (4, 64)).transpose(1, 2) for part in y.split(256, 2))
        return nn.functional.scaled_dot_product_attention(*heads)

    x, follow = (
        torch.randn(2, 16, 256).half(),
        attend if after == "split into heads" else lambda y: y.mT.contiguous(),
    )
    model = quantize(
        Function(lambda m, x: follow(m.fc(x)), fc=nn.Linear(256, 768, bias=False).half()), format, x
    )
    lowered = trtquant.lower(model, (x,), dynamic_shapes=(({0: BATCH, 1: LENGTH},),), target="sm120")

    assert lowered.build().report.layers[0].fused
    assert error(lowered.simulate(x), eager(model, x)) < LIMITS["weight-only"]


def test_the_builders_figures_come_though_logging_is_disabled():
    logging.disable(logging.CRITICAL)
    try:
        report = trtquant.build(quantize(mlp(), "nf4"), (torch.randn(4, 64).half(),), target="sm120").report
    finally:
        logging.disable(logging.NOTSET)
    assert None not in (report.weight_bytes, report.kernels, report.layers[0].fused)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bounds", "derive", "least", "greatest"),
    [
        ({"min": 1, "max": 64}, lambda k: k + 1, [1, 2], [64, 65]),
        ({"min": 1, "max": 64}, lambda k: 4 * k, [1, 4], [64, 256]),
        ({"min": 4, "max": 64}, lambda k: k - 1, [4, 3], [64, 63]),
        ({"min": 2, "max": 64}, lambda k: k - 1, [2, 1], [64, 63]),
        ({"min": 1}, lambda k: 2 * k, [1, 2], [4096, 8192]),
    ],
)
def test_a_derived_axis_keeps_its_relation_at_both_ends(bounds, derive, least, greatest):
    k, x, y = Dim("k", **bounds), torch.randn(8, 64).half(), torch.randn(derive(8), 64).half()
    model = Function(lambda m, x, y: m.net(x) + y.sum(0), net=quantize(mlp(), "nf4", x))
    lowered = trtquant.lower(model, (x, y), dynamic_shapes=(({0: k}, {0: derive(k)}),), target="sm120")
    inputs = lowered.build()._manifest.signature.inputs
    assert [binding.min_shape[0] for binding in inputs] == least
    assert [binding.max_shape[0] for binding in inputs] == greatest
    small = x[: least[0]], y[: least[1]]
    assert error(lowered.simulate(*small), eager(model, *small)) < LIMITS["nf4"]
