"""Fusion, kernel code and scratch memory in whole models, from the real builder."""

import copy

import flux
import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from kernel_log import attention_kernels, operands
from models import LIMITS, Function, eager, error, quantize, quantizer
from torch import nn
from torch.export import Dim

import trtquant
from trtquant.ops.planning import layer_tag
from trtquant.recipes.calibration_data import Data
from trtquant.recipes.quantize import Quantization

pytestmark = pytest.mark.slow

IDS = torch.arange(24).view(2, 12) * 7
CALL = {"inputs": (IDS,), "dynamic_shapes": ({0: Dim("b", min=1, max=4), 1: Dim("s", min=1, max=64)},)}
# The lowering, and how many of its matmul's operands must be of the narrow type.
FUSED = {
    "nvfp4": ("fp4_matmul", "FP4E2M1", 2),
    "fp8": ("fp8_matmul", "FP8", 2),
    "int8": ("int8_matmul", "Int8", 2),
    "int4": ("int4_matmul", "Int4", 1),
    "quanto-int4": ("int4_matmul", "Int4", 1),
}
TYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def llama(layers, dtype=torch.float16):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=300, num_hidden_layers=layers, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def by_recipe(model, recipe):
    return Quantization(recipe, keeps_head=True).apply(model, Data.of_call(IDS))


def assert_fused(report, kernels, recipe, attentions):
    lowering, packed, count = FUSED[recipe]
    rows = [row for row in report.layers if row.weights]
    assert {(row.lowering, row.fused) for row in rows} == {(lowering, True)}
    for row in rows:
        assert max(operands(k).count(packed) for k in kernels if layer_tag(row.name) in k) >= count
    assert len(attention_kernels(kernels)) == attentions


@TYPES
@pytest.mark.parametrize("recipe", FUSED)
def test_every_layer_of_a_language_model_fuses(recipe, dtype, kernels):
    """Three blocks, so that it has enough layers to share their kernels."""
    lowered = trtquant.lower(by_recipe(llama(3, dtype), recipe), **CALL, target="sm120")
    assert_fused(lowered.build().report, kernels, recipe, attentions=3)
    quantizers = [layer for layer in lowered._layers.layers if layer.kind in ("QUANTIZE", "DYNAMIC_QUANTIZE")]
    # One for Q, K and V, one for gate and up, and two more.
    assert len(quantizers) == (0 if "int4" in recipe else 3 * 4)


@TYPES
@pytest.mark.parametrize("recipe", FUSED)
def test_every_layer_of_flux_fuses(recipe, dtype, kernels):
    model, call = flux.quantized(recipe, flux.TINY, dtype)
    assert_fused(trtquant.build(model, **call, target="sm120").report, kernels, recipe, attentions=2)


def with_fp8_attention(model, run):
    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    config["quant_cfg"].append({"quantizer_name": "*[qkv]_bmm_quantizer", "cfg": {"num_bits": (4, 3)}})
    with torch.no_grad():
        return mtq.quantize(model, config, run)


@TYPES
def test_a_language_model_s_quantized_attention_is_one_fp8_kernel(dtype, kernels):
    model = with_fp8_attention(llama(1, dtype), lambda m: m(IDS))
    lowered = trtquant.lower(model, **CALL, target="sm120")
    lowered.build()
    assert [types.count("FP8") for types in attention_kernels(kernels)] == [3]
    assert trtquant.check(model, **CALL, target="sm120").passed


@TYPES
def test_flux_s_quantized_attention_is_one_fp8_kernel(dtype, kernels):
    model, call = flux.dense(flux.TINY, dtype)
    trtquant.build(with_fp8_attention(model, lambda m: m(**call["kwargs"])), **call, target="sm120")
    assert [types.count("FP8") for types in attention_kernels(kernels)] == [3, 3]


@pytest.mark.parametrize(
    ("mask", "least", "width", "reason"),
    [
        ("none", 1, 64, None),
        ("bool", 1, 64, None),
        ("float", 1, 64, None),
        ("causal", 32, 256, None),
        ("causal", 31, 64, "32 keys"),
        ("none", 32, 264, "up to 256"),
    ],
)
def test_quantized_attention_builds_at_any_length_or_says_why_it_is_not_fp8(
    mask, least, width, reason, kernels
):
    def attend(m, x, bias):
        given = {"bool": bias > 0, "float": bias}.get(mask)
        parts = (m.q(x), m.q(x.flip(1)), m.q(-x))
        return nn.functional.scaled_dot_product_attention(*parts, attn_mask=given, is_causal=mask == "causal")

    def inputs(length):
        return torch.randn(2, 4, length, width).half() / 2, torch.randn(2, 1, length, length).half()

    model, length = Function(attend, q=quantizer("fp8", 4.0)), Dim("length", min=least, max=64)
    shapes = (({2: length}, {2: length, 3: length}),)
    lowered = trtquant.lower(model, inputs(40), dynamic_shapes=shapes, target="sm120")
    (row,) = lowered.build().report.layers
    assert (reason or "in FP8, and") in row.note
    assert any(types.count("FP8") == 3 for types in attention_kernels(kernels)) == (reason is None)
    given = inputs(least + 2)
    assert error(lowered.simulate(*given), eager(model, *given)) < LIMITS["fp8"]


@pytest.mark.parametrize("recipe", ["nvfp4", "int8"])
def test_layers_that_share_their_kernels_still_match_eager(recipe):
    """tests/project/test_pretrained.py holds the size that this gains."""
    model = by_recipe(llama(5), recipe)
    layers = trtquant.lower(model, (IDS,), target="sm120")._layers.layers
    assert any(layer.kind == "REDUCE" and layer.attributes["op"] == "MAX" for layer in layers)
    assert trtquant.check(model, (IDS,), target="sm120").passed


def test_scratch_holds_one_decoded_layer_at_any_depth_though_layers_share_an_input():
    def forward(m, x, time):
        for q, k, modulation in m.blocks:
            x = x + q(x) * k(x).sigmoid() + modulation(nn.functional.silu(time))
        return x

    def scratch(depth):
        blocks = [nn.ModuleList(nn.Linear(1024, 1024) for _ in range(3)) for _ in range(depth)]
        inputs, model = (
            torch.randn(2, 4, 1024).half().unbind(),
            Function(forward, blocks=nn.ModuleList(blocks)),
        )
        lowered = trtquant.lower(quantize(model.half(), "nf4-nested"), inputs, target="sm120")
        assert error(lowered.simulate(*inputs), eager(model, *inputs)) < LIMITS["nf4"]
        return lowered.build().report.scratch_bytes

    x = torch.randn(4, 1024).half()
    one_layer = trtquant.build(quantize(nn.Linear(1024, 1024).half(), "nf4"), (x,), target="sm120").report
    assert max(scratch(1), scratch(12)) < one_layer.scratch_bytes + 1024**2
