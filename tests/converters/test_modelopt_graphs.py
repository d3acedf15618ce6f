"""ModelOpt's quantizer nodes in a graph, wherever they stand and whatever they are called."""

import copy

import modelopt.torch.quantization as mtq
import pytest
import torch
from models import LIMITS, Function, eager, error, exported, mlp, quantize, quantizer
from torch import nn
from torch.export import Dim
from torch.nn.functional import linear

import trtquant
from trtquant.backend import definition, ranges
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.torch_trt import trt
from trtquant.core.target import Target
from trtquant.network.from_tensorrt import read_network
from trtquant.network.simulator import simulate

PRODUCTS = {
    "linear": lambda m, x: linear(m.weight_quantizer(x), m.input_quantizer(m.w)),
    "matmul": lambda m, x: m.weight_quantizer(x) @ m.input_quantizer(m.w).t(),
}


def misnamed(format, function, x):
    """The quantizer called weight_quantizer is the input's, and the other way round."""
    w = nn.Parameter(torch.randn(128, 64).half())
    return Function(
        function,
        w=w,
        weight_quantizer=quantizer(format, x.abs().max()),
        input_quantizer=quantizer(format, w.abs().max()),
    )


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_weight_is_told_by_being_constant_and_not_by_name(format, product):
    x = torch.randn(2, 8, 64).half()
    model = misnamed(format, PRODUCTS[product], x)
    lowered = trtquant.lower(model, (x,), target="sm120")

    (layer,) = lowered.build().report.layers
    assert (layer.name, layer.weights, layer.fused) == ("input_quantizer", 128 * 64, True)
    assert error(lowered.simulate(x), eager(model, x)) < LIMITS[format]
    assert {layer.lowering for layer in trtquant.inspect(model, target="sm120").layers} == {"pending"}


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("target", ["sm120", "sm89", "sm86"])
def test_a_weight_that_no_linear_layer_reads_stays_packed(format, target):
    x, w = torch.randn(8, 1024).half(), nn.Parameter(torch.randn(1024, 1000).half())
    model = Function(lambda m, x: x @ m.q(m.w), w=w, q=quantizer(format, w.abs().max()))
    lowered = trtquant.lower(model, (x,), target=target)
    report = lowered.build().report

    assert report.weight_bytes < 1.05 * {"nvfp4": 4.5, "fp8": 8}[format] * w.numel() / 8
    assert report.layers[0].fused is False
    assert error(lowered.simulate(x), eager(model, x)) < 0.001


@pytest.mark.parametrize(("format", "target"), [("fp8", "sm89"), ("nvfp4", "sm120")])
def test_a_convolution(format, target):
    x = torch.randn(1, 32, 32, 32).half()
    model = quantize(nn.Sequential(nn.Conv2d(32, 64, 3, padding=1)).half().eval(), format, x)
    lowered = trtquant.lower(model, (x,), target=target)

    weight, activation = lowered.build().report.layers
    assert (weight.name, weight.fused) == ("0", format == "fp8")
    assert (activation.name, activation.lowering) == ("0.input_quantizer", "activation")
    assert error(lowered.simulate(x), eager(model, x)) < 0.001


def test_a_pre_quant_scale_and_an_output_quantizer_are_kept():
    x = torch.randn(8, 64).half()
    model = quantize(mlp(), "nvfp4", x)
    plain = eager(model, x)
    model[0].input_quantizer.pre_quant_scale = torch.rand(64).half()
    model[2].output_quantizer = quantizer("fp8", 0.1)
    lowered = trtquant.lower(model, (x,), target="sm120")

    assert error(plain, eager(model, x)) > 2 * LIMITS["nvfp4"]
    assert error(lowered.simulate(x), eager(model, x)) < LIMITS["nvfp4"]
    assert [layer.fused for layer in lowered.build().report.layers] == [True, True, None]


def test_an_activation_that_the_target_cannot_quantize_is_reported():
    x = torch.randn(8, 64).half()
    lowered = trtquant.lower(
        Function(lambda m, x: m.q(x) * 2, q=quantizer("nvfp4", 3.0)), (x,), target="sm89"
    )

    (row,) = lowered.build().report.layers
    assert (row.name, row.lowering, row.exact) == ("q", "unquantized", False)
    assert torch.equal(lowered.simulate(x), x * 2)


def test_nvfp4_along_a_dynamic_axis_is_refused():
    model, dynamic = Function(lambda m, x: m.q(x), q=quantizer("nvfp4", 3.0)), (({1: Dim("k", max=64)},),)
    with pytest.raises(trtquant.TrtQuantError, match=r"^q: TensorRT cannot quantize.*axis of dynamic length"):
        trtquant.lower(model, (torch.randn(8, 32),), dynamic_shapes=dynamic, target="sm120")


def with_blocks(size):
    return {"block_sizes": {-1: size, "type": "dynamic", "scale_bits": (4, 3)}}


@pytest.mark.parametrize("export_first", [False, True])
@pytest.mark.parametrize(
    ("role", "changes", "message"),
    [
        ("input", with_blocks(32), "NVFP4 activations in blocks of 32"),
        ("weight", with_blocks(7), "NVFP4 in blocks of 7"),
        ("weight", {"num_bits": (4, 3)}, "E4M3 in blocks of 16 with E4M3 scales"),
        ("input", {"num_bits": (3, 2)}, "E3M2 in blocks of 16 with E4M3 scales"),
        ("input", {"num_bits": 12, "block_sizes": None}, "INT12"),
    ],
)
def test_other_blocks_and_widths_are_refused(export_first, role, changes, message):
    x = torch.randn(8, 64).half()
    model = quantize(mlp(), "nvfp4", x)
    setattr(model[2], f"{role}_quantizer", quantizer("nvfp4", 1.0, **changes))
    with pytest.raises(trtquant.TrtQuantError, match=f"^2.*cannot lower ModelOpt's {message}"):
        trtquant.lower(exported(model, x) if export_first else model, (x,), target="sm120")


@pytest.mark.parametrize("export_first", [False, True])
@pytest.mark.parametrize("config", ["NVFP4_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
def test_uncalibrated_quantizers_are_refused(export_first, config):
    x = torch.randn(8, 64).half()
    model = mtq.quantize(mlp(), copy.deepcopy(getattr(mtq, config)))
    with pytest.raises(
        trtquant.TrtQuantError, match=r"^0\W+input_quantizer: this quantizer is not calibrated"
    ):
        trtquant.lower(exported(model, x) if export_first else model, (x,), target="sm120")


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_the_converters_alone_take_a_graph_that_skipped_the_passes(format):
    x = torch.randn(8, 64).half()
    model = misnamed(format, PRODUCTS["linear"], x)
    module = exported(model, x).module(check_guards=False)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    module.graph.eliminate_dead_code()
    with answering_device_queries(Target(120)):
        defined = definition.define(module, ranges.input_specs(module), definition.default_settings())
    network = read_network(trt, defined.network, defined)

    (actual,) = simulate(network, {network.inputs[0].name: x}).values()
    assert error(actual, eager(model, x)) < 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "make", "bits"),
    [
        ("fp8", lambda: nn.Conv2d(4, 768, 16, 16), 8),
        ("fp8", lambda: nn.Conv2d(8, 512, 5), 8),
        ("fp8", lambda: nn.Conv2d(2048, 2048, 7, groups=2048), 8),
        ("fp8", lambda: nn.ConvTranspose2d(128, 128, 4, 2), 8),
        ("nvfp4", lambda: nn.Conv2d(128, 128, 3), 8),
        ("nvfp4", lambda: nn.Conv2d(4, 768, 16, 16), 4.5),
    ],
)
def test_convolutions_of_any_kind_stay_packed(format, make, bits):
    convolution = make().half()
    x = torch.randn(1, convolution.in_channels, 32, 32).half()
    report = trtquant.build(quantize(nn.Sequential(convolution), format, x), (x,), target="sm120").report
    assert report.weight_bytes < 1.2 * bits * convolution.weight.numel() / 8 + 8 * convolution.out_channels


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.slow
def test_multihead_attention_keeps_the_float_weight_that_eager_uses(format):
    x = torch.randn(2, 8, 64)
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, activation=nn.SiLU()).eval()
    model = quantize(nn.Sequential(layer), format, x)
    lowered = trtquant.lower(model, (x,), target="sm120")

    assert [row.name for row in lowered.report.layers] == ["0.linear1", "0.linear2"]
    assert "0.self_attn.out_proj" in lowered.report.notes[0]
    assert error(lowered.simulate(x), eager(model, x)) < 0.001


def test_a_float_weight_read_outside_its_layer_is_not_exact():
    x = torch.randn(4, 64)
    model = quantize(Function(lambda m, x: m.fc(x) @ m.fc.weight, fc=nn.Linear(64, 32)), "fp8", x)
    rows = trtquant.lower(model, (x,), target="sm120").report.layers
    assert [(row.name, row.exact) for row in rows] == [("fc", True), ("fc.weight", False)]


def test_autocast_in_the_models_own_code():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.fc(x)

    x = torch.randn(4, 64).bfloat16().float()
    model = quantize(Function(forward, fc=nn.Linear(64, 32)), "fp8", x)
    assert error(trtquant.lower(model, (x,), target="sm120").simulate(x), eager(model, x)) < 2**-7
