"""``prefer``, ``requantize``, ``quantize_embeddings``, and the count of bytes moved."""

import json
from typing import get_args

import pytest
import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from models import LIMITS, Function, bnb_weight, eager, error, exported, linear4bit, mlp, quantize, tiny_llama
from optimum import quanto
from torch import nn
from torch.export import Dim
from torchao import quantization as ao
from zoo import WEIGHT_ONLY, ZOO, reference

import trtquant
from trtquant.core.target import FusedFormat
from trtquant.formats.rounding import requantized
from trtquant.ops.modules import PackedWeight

WEIGHTS = 256 * 256
LOWERED = {"int8": "int8_weight_matmul", "fp8": "fp8_matmul", "int4": "int4_matmul", "nvfp4": "fp4_matmul"}
IDS = torch.arange(24).view(2, 12) * 7


def nf4(width=256):
    return quantize(mlp(width), "nf4")


def engine_weight(model, **options):
    """What the network multiplies by, which an identity matrix brings out."""
    eye = torch.eye(model.in_features).half()
    lowered = trtquant.lower(model, (eye,), target="sm120", **options)
    return lowered.simulate(eye).T, lowered.report.layers[0]


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("bitsandbytes NF4, nested", 12.75),
        ("bitsandbytes FP4", 12.75),
        ("ModelOpt NVFP4, weights only", 10),
        ("quanto int2", 4.25),
    ],
)
@pytest.mark.slow
def test_speed_spends_memory_on_a_fused_form_that_is_still_exact(name, bits):
    x = torch.randn(2, 8, 256).half()
    model, dynamic = ZOO[name].quantize(mlp(256), x), ({1: Dim("n", min=1, max=64)},)
    lowered = trtquant.lower(model, (x,), dynamic_shapes=dynamic, target="sm120", prefer="speed")
    for row in lowered.build().report.layers:
        assert (row.lowering, row.fused, row.exact) == ("int4_planes_matmul", True, True)
        assert (row.bits_per_weight, row.bytes_written) == (bits, 0)
    assert error(lowered.simulate(x), reference(model, x)) < WEIGHT_ONLY


def test_three_planes_are_as_close_to_nf4_as_float16_rounding_is():
    layer = linear4bit(nn.Linear(128, 256, bias=False).half())
    weight, row = engine_weight(layer, prefer="speed")
    assert row.lowering == "int4_planes_matmul"
    assert max(error(weight, bnb_weight(layer)), row.weight_error) < torch.finfo(torch.float16).eps


def test_speed_still_decodes_for_many_rows_and_says_why():
    (row, _) = trtquant.lower(
        nf4(), (torch.randn(512, 256).half(),), target="sm120", prefer="speed"
    ).report.layers
    assert (row.lowering, row.declined["int4_planes_matmul"]) == (
        "lookup",
        "needs inputs of 128 rows or fewer",
    )


@pytest.mark.parametrize("format", get_args(FusedFormat))
@pytest.mark.slow
def test_requantized_layers_fuse(format):
    x, model = torch.randn(2, 8, 256).half(), nf4()
    dynamic = ({1: Dim("n", min=1, max=64)},)
    lowered = trtquant.lower(model, (x,), dynamic_shapes=dynamic, target="sm120", requantize=format)
    report = lowered.build().report
    for row in report.layers:
        assert (row.format, row.requantized_from, row.lowering) == (format, "nf4", LOWERED[format])
        assert (row.fused, row.exact) == (True, False)
    prepared = trtquant.prepare(model, target="sm120", requantize=format)
    assert error(lowered.simulate(x), eager(prepared, x)) < LIMITS.get(format, WEIGHT_ONLY)
    assert f"The largest weight error is {max(row.weight_error for row in report.layers):.2%}" in str(report)


def by_a_library(format, weight):
    if format == "nvfp4":
        packed, scales, overall = NVFP4QTensor.quantize(weight, 16)
        return packed.dequantize(weight.dtype, scale=scales, double_scale=overall, block_sizes={-1: 16})
    if format == "int4":
        layer = nn.Linear(*weight.shape[::-1], bias=False)
        layer.weight.data = weight
        mapping = ao.MappingType.SYMMETRIC_NO_CLIPPING_ERR
        ao.quantize_(layer, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), mapping))
        return layer.weight.dequantize()
    qtype = quanto.qint8 if format == "int8" else quanto.qfloat8
    return quanto.quantize_weight(weight, qtype, 0, quanto.absmax_scale(weight, qtype, 0)).dequantize()


@pytest.mark.parametrize("format", get_args(FusedFormat))
def test_floats_are_rounded_as_a_library_rounds_them(format):
    source = torch.randn(64, 128)
    expected, (weight, lost) = (
        by_a_library(format, source.clone()),
        requantized(source, format, torch.float32),
    )
    assert lost == pytest.approx(error(expected, source), rel=0.001)
    assert error(weight.decode(), expected) < 0.01 * lost


@pytest.mark.parametrize("format", get_args(FusedFormat))
@pytest.mark.parametrize(
    "draw", [torch.randn, lambda *shape: torch.rand(shape) - 0.5], ids=["normal", "uniform"]
)
def test_the_errors_of_a_second_rounding_are_reported_and_do_not_add_up(format, draw):
    dense = nn.Linear(4096, 128, bias=False)
    dense.weight.data = draw(128, 4096)
    source = bnb_weight(layer := linear4bit(dense))
    prepared = trtquant.prepare(layer, target="sm120", requantize=format)
    (row,) = trtquant.inspect(prepared, target="sm120").layers
    (holder,) = (module for module in prepared.modules() if isinstance(module, PackedWeight))
    weight = holder.found().layer.weight.decode()

    assert row.weight_error == pytest.approx(error(weight, source), rel=0.001)
    assert row.weight_error < 1.15 * error(by_a_library(format, source.clone()), source)
    # For an input of ones, the error that all outputs share is below a single output's usual one.
    assert (weight - source).sum(1).mean().abs() < (weight - source).norm(dim=1).mean()


def test_max_weight_error_keeps_the_layers_that_would_lose_more():
    model = mlp(256)
    model[2].weight.data[:, 0] = 1  # An outlier in each row coarsens its INT8 steps.
    model = quantize(model, "nf4")
    low, high = (
        row.weight_error for row in trtquant.inspect(model, target="sm120", requantize="int8").layers
    )
    limit = (low + high) / 2
    changed, kept = trtquant.inspect(model, target="sm120", requantize="int8", max_weight_error=limit).layers
    assert (changed.format, changed.weight_error) == ("int8", low)
    assert (kept.format, kept.weight_error, kept.exact, kept.requantized_from) == ("nf4", 0, True, None)
    assert "more than max_weight_error" in kept.note


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"include": "mlp"}, 6),
        ({"include": ["*.mlp.*", "q_proj"]}, 8),
        ({"exclude": ("layers.0",)}, 7),
        ({"include": "self_attn", "exclude": "[kv]_proj"}, 4),
        ({"include": "model.layers.1.mlp.down_proj"}, 1),
    ],
)
def test_patterns_select_and_exclude(options, count):
    report = trtquant.inspect(quantize(tiny_llama(), "nf4"), target="sm120", requantize="int8", **options)
    assert sorted(row.format for row in report.layers) == ["int8"] * count + ["nf4"] * (14 - count)


def test_a_layer_that_fuses_already_is_requantized_only_to_fewer_bits():
    x = torch.randn(4, 256).half()
    model = quantize(mlp(256), "fp8", x)
    same, fewer = (trtquant.inspect(model, target="sm120", requantize=f).layers[0] for f in ("int8", "int4"))
    assert (same.format, same.exact, fewer.format) == ("fp8", True, "int4")
    assert "fused as it is" in same.note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requantize": "nf4"}, "Use one of int8, fp8, int4, nvfp4"),
        ({"requantize": "nvfp4", "target": "sm89"}, "sm89 has no NVFP4"),
        ({"requantize": "int8", "include": "attn"}, "'attn', which matches none .*: 0, 2"),
        ({"requantize": "int8", "exclude": [0]}, "Give patterns of layer names"),
        ({"requantize": "int8", "max_weight_error": float("nan")}, "such as 0.01"),
        ({"max_weight_error": 0.01}, "only for requantize"),
        ({"quantize_embeddings": "int8"}, "found no embedding"),
    ],
)
def test_options_that_could_do_nothing_are_refused(options, message):
    with pytest.raises(trtquant.TrtQuantError, match=message):
        trtquant.inspect(nf4(64), **{"target": "sm120"} | options)


@pytest.mark.parametrize("include", ["embed_tokens", "mlp"])
def test_patterns_that_leave_an_option_no_layer_are_refused(include):
    options = {"quantize_embeddings": "int8", "requantize": "int8", "include": [include, "q_proj"]}
    with pytest.raises(trtquant.TrtQuantError, match="leave quantize_embeddings no layer"):
        trtquant.inspect(quantize(tiny_llama(), "nf4"), target="sm120", **options)


def test_a_program_keeps_the_preference_that_it_was_prepared_with():
    program = exported(trtquant.prepare(nf4(), target="sm120", prefer="speed"), torch.randn(4, 256).half())
    assert trtquant.lower(program, target="sm120").report.layers[0].lowering == "int4_planes_matmul"


def test_a_layer_that_the_builder_fuses_by_itself_writes_nothing():
    layer = linear4bit(nn.Linear(64, 1).half())
    (row,) = trtquant.build(layer, (torch.randn(4, 64).half(),), target="sm120").report.layers
    assert (row.lowering, row.fused, row.bytes_read, row.bytes_written) == ("lookup", True, row.nbytes, 0)
    assert not row.note


def test_an_exported_program_cannot_be_requantized():
    program = exported(trtquant.prepare(nf4(64), target="sm120"), torch.randn(4, 64).half())
    with pytest.raises(trtquant.TrtQuantError, match="Pass the module itself"):
        trtquant.lower(program, target="sm120", requantize="int8")


@pytest.mark.slow
@pytest.mark.parametrize(("format", "bits"), [("int8", 8.125), ("int4", 4.5)])
@pytest.mark.parametrize("axes", [(), (1,), (0, 1)], ids=str)
def test_a_tied_embedding_and_head_are_quantized_and_stored_once(format, bits, axes):
    embedding, head = nn.Embedding(4096, 256), nn.Linear(256, 4096, bias=False)
    head.weight = embedding.weight
    members = {"embedding": embedding, "fc": linear4bit(nn.Linear(256, 256).half()), "head": head}
    model = Function(lambda m, ids: m.head(m.fc(m.embedding(ids))), **members).half()
    shapes = (({axis: Dim(f"n{axis}", min=1, max=16) for axis in axes},),)
    lowered = trtquant.lower(model, (IDS,), dynamic_shapes=shapes, target="sm120", quantize_embeddings=format)
    report = lowered.build().report
    rows = {row.name: row for row in report.layers}

    assert (rows["embedding"].requantized_from, rows["head"].fused) == ("float16", True)
    assert report.weight_bytes < 1.1 * (4096 * 256 * bits + WEIGHTS * 4.5) / 8
    assert error(lowered.simulate(IDS), eager(model, IDS)) < 2 * rows["head"].weight_error
    assert embedding.weight.dtype == torch.float16


@pytest.mark.parametrize("format", ["nf4", "fp8"])
def test_a_language_model_names_its_embedding_and_head(format):
    model = quantize(tiny_llama(), format, IDS)
    report = trtquant.inspect(model, target="sm120", quantize_embeddings="int8")
    assert [row.name for row in report.layers if row.requantized_from] == ["model.embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("format", "read", "written"), [("fp8", WEIGHTS, 0), ("nf4", WEIGHTS * (2 + 4.5 / 8), 2 * WEIGHTS)]
)
def test_bytes_moved_are_counted_for_each_call_and_set_beside_fp16(format, read, written):
    x = torch.randn(4, 256).half()
    model = quantize(Function(lambda m, x: m.fc(m.fc(x)), fc=nn.Linear(256, 256).half()), format, x)
    report = trtquant.build(model, (x,), target="sm120").report
    expected = {"bytes_read": 2 * read, "bytes_written": 2 * written, "fp16_bytes": 4 * WEIGHTS}
    assert report.to_dict()["traffic"] == pytest.approx(expected, rel=0.001)
    assert "a count, not a timing" in str(report)
    assert ("moves more bytes than fp16" in report.layers[0].note) == (format == "nf4")


@pytest.mark.parametrize("format", get_args(FusedFormat))
def test_check_compares_a_requantized_model_with_the_one_that_was_given(format):
    result = trtquant.check(nf4(), (torch.randn(4, 256).half(),), target="sm120", requantize=format)
    assert (result.reference, result.failures) == ("eager", ())
    assert min(layer.relative_l2 for layer in result.layers) > 0.002


@pytest.mark.usefixtures("workplace")
def test_the_command_line_takes_them_all(run, llama):
    flags = "--requantize INT8 --include mlp --include embed_tokens --include lm_head --exclude layers.0"
    flags += " --max-weight-error 5% --quantize-embeddings int8 --prefer speed"
    status, out, _ = run(f"inspect llama --quantize nf4 --target sm120 --json {flags}")
    lowerings = [layer["lowering"] for layer in json.loads(out)["layers"]]
    assert (status, lowerings.count("int8_weight_matmul")) == (0, 4)
