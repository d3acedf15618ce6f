"""``torch_tensorrt.compile`` itself, with a test for each trap that only a GPU would show.

Its last step loads the plan onto a GPU. So that step is intercepted, and the partition that it is given
is built by the real builder and run by the simulator.
"""

import ctypes
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import FORMATS, LIMITS, Function, eager, error, exported, mlp, quantize, quantizer, tiny_llama
from stock_compile import Partition, only_partition, stock
from torch import nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention

import trtquant
import trtquant.converters
from trtquant.backend.torch_trt import torch_tensorrt


def test_the_example(gpu, monkeypatch):
    monkeypatch.syspath_prepend(examples := Path(__file__).parents[2] / "examples")
    script = runpy.run_path(str(examples / "compile.py"))
    model, (x,) = script["quantized"]()
    assert error(only_partition(script["compiled"](model, x))(x), eager(model, x)) < LIMITS["fp8"]


def test_layers_left_to_pytorch_survive_torch_tensorrt_save(gpu, tmp_path):
    """Saving an engine needs its GPU, so tests/runtime/test_gpu.py has that half."""
    x, model = torch.randn(4, 64).half(), quantize(mlp(), "nf4")
    compiled = trtquant.compile(model, (x,), min_block_size=100)
    torch_tensorrt.save(compiled, str(tmp_path / "model.ep"), arg_inputs=[x])
    program = torch.export.load(tmp_path / "model.ep")
    assert "trtquant.linear" in str(program.graph)
    assert error(program.module()(x), eager(model, x)) < LIMITS["nf4"]


@pytest.mark.parametrize(
    ("format", "way"),
    [(format, way) for format in FORMATS for way in ("prepare", "trtquant.compile")]
    + [(format, way) for format in ("nvfp4", "fp8") for way in ("as it is", "exported")],
)
@pytest.mark.slow
def test_one_partition_that_stays_packed(gpu, format, way):
    x = torch.randn(2, 8, 1024).half()
    model = quantize(mlp(1024), format, x)
    compiled = {
        "prepare": lambda: stock(trtquant.prepare(model), x),
        "trtquant.compile": lambda: trtquant.compile(model, (x,)),
        "as it is": lambda: stock(model, x),
        "exported": lambda: stock(exported(model, x), x),
    }[way]()

    partition = only_partition(compiled)
    assert partition.ops.count(torch.ops.trtquant.linear.default) == 2
    assert partition.log.totals["Weights"] < 1.05 * 2**18 * (8 if format == "fp8" else 4.5)
    assert error(compiled(x), eager(model, x)) < LIMITS[format]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "fp8", "nf4-nested"])
def test_lower_defines_the_network_that_the_stock_entry_point_does(gpu, format):
    ids, dynamic = torch.randint(300, (2, 12)), ({0: Dim("b", min=1, max=4), 1: Dim("s", min=1, max=64)},)
    model = quantize(tiny_llama(layers=1), format, ids)
    compiled = trtquant.compile(model, (ids,), dynamic_shapes=dynamic)
    lowered = trtquant.lower(model, (ids,), dynamic_shapes=dynamic)

    def outline(network):
        return [(layer.kind, [(v.dtype, v.shape) for v in layer.outputs]) for layer in network.layers]

    assert outline(only_partition(compiled).network) == outline(lowered._layers)
    assert torch.equal(compiled(ids[:1, :5]).logits, lowered.simulate(ids[:1, :5]).logits)


def test_compile_takes_torch_tensorrts_input_specs(gpu):
    model = quantize(mlp(), "nf4")
    spec = torch_tensorrt.Input(min_shape=(1, 64), opt_shape=(4, 64), max_shape=(9, 64), dtype=torch.float16)
    x = torch.randn(7, 64).half()
    assert error(trtquant.compile(model, [spec])(x), eager(model, x)) < LIMITS["nf4"]


def test_a_single_layer_is_compiled_despite_the_minimum_block_size(gpu):
    x, prepared = torch.randn(4, 64).half(), trtquant.prepare(quantize(nn.Linear(64, 64).half(), "nf4"))
    assert not any(isinstance(module, Partition) for module in stock(prepared, x, min_block_size=5).modules())
    only_partition(stock(prepared, x))


@pytest.mark.slow
def test_a_double_constant_is_truncated(gpu):
    x = torch.randn(4, 64)
    model = Function(
        lambda m, x: (m.fc(x) * m.gain).float(), fc=nn.Linear(64, 64), gain=torch.rand(64).double()
    )
    model = quantize(model, "nf4")
    assert error(stock(exported(trtquant.prepare(model), x), x)(x), eager(model, x)) < LIMITS["nf4"]


@pytest.mark.slow
def test_an_attention_mask_is_not_taken_for_a_causal_one(gpu):
    # Export gives this op on a GPU, and with Torch-TensorRT's default setting, its own pass drops the mask.
    def attend(m, x, bias):
        return torch.ops.aten._scaled_dot_product_efficient_attention(m.fc(x), x, x, bias, False)[0]

    x, bias = torch.randn(1, 2, 8, 64).half(), torch.randn(1, 2, 8, 8).half()
    model = quantize(Function(attend, fc=nn.Linear(64, 64).half()), "nf4")
    expected = scaled_dot_product_attention(eager(model.fc, x), x, x, bias)
    program = exported(trtquant.prepare(model), x, bias)
    for compiled in (stock(program, x, bias), trtquant.compile(model, (x, bias), attn_bias_is_causal=True)):
        assert error(compiled(x, bias), expected) < LIMITS["nf4"]


@pytest.mark.parametrize("gpu", [89], indirect=True)
def test_a_modelopt_model_is_planned_for_the_gpu_that_is_present(gpu):
    x = torch.randn(4, 64).half()
    with pytest.warns(UserWarning, match="0, 2: sm89 has no FP4"):
        partition = only_partition(stock(quantize(mlp(), "nvfp4", x), x))
    assert {"INT4"} == {v.dtype for layer in partition.network.layers for v in layer.outputs} & {
        "INT4",
        "FP4",
    }


def test_a_node_that_we_cannot_lower_never_falls_to_the_stock_converter(gpu):
    blocks = {-1: 32, "type": "dynamic", "scale_bits": (4, 3)}
    model = Function(lambda m, x: m.q(x), q=quantizer("nvfp4", 1.0, block_sizes=blocks))
    x = torch.randn(4, 64)
    program = exported(model, x, dynamic_shapes=(({0: Dim("b", max=8)},),))
    with pytest.raises(trtquant.TrtQuantError, match="blocks of 32"):
        stock(program, x)
    (node,) = (node for node in program.graph.nodes if "quantize" in str(node.target))
    converter, *_ = torch_tensorrt.dynamo.conversion.DYNAMO_CONVERTERS[node]
    assert converter.__module__.startswith("trtquant.")


def test_the_constant_folder_decodes_no_weight(gpu, monkeypatch):
    x = torch.randn(4, 64).half()
    model = quantize(mlp(), "nvfp4", x)
    monkeypatch.setattr("trtquant.formats.QuantizedWeight.decode", lambda self: pytest.fail("decoded"))
    only_partition(stock(model, x))  # ModelOpt's own op would raise too, for want of CUDA.


def test_fp8_quantizers_around_attention_are_left_for_torch_tensorrt(gpu):
    def attend(m, q, k, v):
        return scaled_dot_product_attention(m.q(q), m.q(k), m.q(v))

    inputs = [torch.randn(1, 4, 64, 64).half() for _ in range(3)]
    partition = only_partition(stock(exported(Function(attend, q=quantizer("fp8", 4.0)), *inputs), *inputs))
    (attention,) = (layer for layer in partition.network.layers if layer.kind == "ATTENTION_OUTPUT")
    assert attention.attributes["normalization_quantize_to_type"] == "FP8"


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_weights_that_arrive_as_temporary_copies_give_the_same_plan(gpu, monkeypatch, format):
    x = torch.randn(4, 128).half()
    model = quantize(mlp(128), format, x)
    expected = only_partition(trtquant.compile(model, (x,))).plan

    interpreter = torch_tensorrt.dynamo.conversion.TRTInterpreter
    get_attr = interpreter.get_attr
    monkeypatch.setattr(interpreter, "get_attr", lambda *args: get_attr(*args).clone())
    libc, m_perturb = ctypes.CDLL(None), -6
    assert libc.mallopt(m_perturb, 0xA5)  # As MALLOC_PERTURB_ does: freed memory is overwritten.
    try:
        assert only_partition(trtquant.compile(model, (x,))).plan == expected
    finally:
        libc.mallopt(m_perturb, 0)


@pytest.mark.parametrize("format", ["nvfp4", "nf4"])
def test_refitting_is_refused(gpu, format):
    x = torch.randn(4, 64).half()
    with pytest.raises(trtquant.TrtQuantError, match=r"^0: .*immutable_weights=True"):
        trtquant.compile(quantize(mlp(), format, x), (x,), immutable_weights=False)


def test_a_layer_left_to_pytorch_still_works(gpu):
    x = torch.randn(4, 64).half()
    model = quantize(mlp(), "nvfp4", x)
    compiled = stock(model, x, torch_executed_ops={torch.ops.trtquant.linear.default})
    assert len(list(compiled.children())) == 3
    assert error(compiled(x), eager(model, x)) < LIMITS["nvfp4"]


@pytest.mark.slow
def test_fp32_accumulation_keeps_fp4_fused(gpu):
    x = torch.randn(16, 256).half()
    partition = only_partition(stock(quantize(mlp(256), "nvfp4", x), x, use_fp32_acc=True))
    products = [layer for layer in partition.network.layers if layer.kind == "MATRIX_MULTIPLY"]
    assert [layer.outputs[0].dtype for layer in products] == ["FLOAT", "FLOAT"]
    assert sum(("FP4E2M1", 256 * 256) in kernel.constants for kernel in partition.log.kernels) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="here is a GPU")
def test_without_a_gpu_compile_says_so_and_a_dry_run_works():
    x, model = torch.randn(4, 64).half(), quantize(mlp(), "nf4")
    with pytest.raises(trtquant.TrtQuantError, match=r"needs a GPU.*trtquant.build"):
        trtquant.compile(model, (x,), target="sm120")
    compiled = trtquant.compile(model, (x,), target="sm120", dryrun=True)
    assert [name for name, _ in compiled.named_children()] == ["_run_on_acc_0"]


@pytest.mark.slow
def test_imports_are_light_and_leave_nothing_patched():
    script = """
import sys, trtquant, trtquant.cli.main
trtquant.Engine
assert not {"torch", "tensorrt", "tensorrt_rtx"} & sys.modules.keys()
sys.modules["bitsandbytes"] = sys.modules["transformers"] = None
import torch
before = dict(vars(torch.cuda))
import trtquant.converters
assert all(vars(torch.cuda)[name] is before[name] for name in before if callable(before[name]))
assert all(callable(getattr(trtquant, name)) for name in trtquant.__all__)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("gpu", [89], indirect=True)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm120"}, "the GPU is sm89, which lacks the types of sm120"),
        ({"enable_autocast": True, "autocast_low_precision_type": torch.float16}, "would round .* scales"),
    ],
)
def test_options_that_cannot_work_are_refused(gpu, options, message):
    x = torch.randn(4, 64)
    with pytest.raises(trtquant.TrtQuantError, match=message):
        trtquant.compile(quantize(mlp(dtype=torch.float32), "nvfp4", x), (x,), **options)
