"""The rules hold in ``torch_tensorrt.compile`` too, both in its engines and in what it leaves to PyTorch."""

import pytest
import torch
from models import exported
from ordinary import LENGTH, PROBE, Beside, assert_same, rotated, turns_for
from stock_compile import Partition, stock
from torch import nn
from torch.nn import functional as F

import trtquant
from trtquant.backend.torch_trt import torch_tensorrt

X = torch.linspace(-3, 3, 96).reshape(2, 6, 8)
COUNTS = torch.arange(1, 13).view(2, 6)
CALLS = {
    "integer division": (lambda a: a / a.flip(1) + a * 0.5, COUNTS),
    "log_softmax in float16": (lambda x: (x * 20).log_softmax(-1), X.half()),
    "causal attention": (lambda x: F.scaled_dot_product_attention(x[:, :3], x, x, is_causal=True), X),
    "resizing": (lambda x: F.interpolate(x[None], scale_factor=1.7, mode="bicubic"), X),
    "scatter_add": (lambda x, a: x[..., 0].scatter_add(1, a % 3, x[..., 1]), X, COUNTS),
    "a complex input": (rotated, X, turns_for(6)),
    "a complex result": (lambda x: torch.polar(x.abs(), x), X),
    "float64": (lambda x: (x * 3).cos() + x.float(), X.double()),
    "bytes": (lambda a: a * 30 + 100, COUNTS.byte()),
}


def engines(compiled):
    return [module for module in compiled.children() if isinstance(module, Partition)]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["torch_tensorrt.compile", "trtquant.compile", "left to PyTorch"])
@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_equals_eager(gpu, name, way):
    function, *inputs = CALLS[name]
    model, call = Beside(function), (PROBE, tuple(inputs))
    if way == "torch_tensorrt.compile":
        compiled = stock(exported(model, *call), PROBE, *inputs, truncate_double=False)
    else:
        compiled = trtquant.compile(model, call, min_block_size=1 if way == "trtquant.compile" else 1000)
    assert bool(engines(compiled)) == (way != "left to PyTorch")
    assert_same(compiled(*call), model(*call), **{"rtol": 2e-3, "atol": 2e-3} if "16" in name else {})


@pytest.mark.parametrize("blocks", [1, 1000])
@torch.no_grad()
def test_dynamic_sizes(gpu, blocks):
    model = Beside(
        lambda x: F.pad(x, (0, 0, 1, 0))[:, ::2].sum(1) + torch.arange(x.shape[1]).sum() / x.shape[1]
    )
    shapes = (None, ({1: torch.export.Dim.DYNAMIC(min=3, max=LENGTH.max)},))
    compiled = trtquant.compile(model, (PROBE, (X,)), dynamic_shapes=shapes, min_block_size=blocks)
    assert_same(compiled(PROBE, (X[:, :5],)), model(PROBE, (X[:, :5],)))


@torch.no_grad()
def test_a_refused_op_runs_in_pytorch_and_not_in_a_stock_converter(gpu):
    """Torch-TensorRT would draw the numbers once, and keep them in the engine."""
    compiled = trtquant.compile(Beside(lambda x: x * 2 + torch.rand(2, 6, 8)), (PROBE, (X,)))
    first, second = (compiled(PROBE, (X,))[1] for _ in range(2))
    assert engines(compiled)
    assert not torch.equal(first, second)
    assert (first - 2 * X - 0.5).abs().max() <= 0.5001


@torch.no_grad()
def test_an_op_that_the_user_leaves_to_pytorch_is_not_rewritten(gpu):
    op = torch.ops.aten.log1p.default
    compiled = trtquant.compile(Beside(lambda x: x.abs().log1p() * 2), (PROBE, (X,)), torch_executed_ops={op})
    graphs = [module.graph for module in compiled.modules() if hasattr(module, "graph")]
    assert op in [node.target for graph in graphs for node in graph.nodes]


@torch.no_grad()
def test_a_model_with_nothing_quantized_keeps_torch_tensorrts_own_lowering(gpu):
    trtquant.compile(Beside(F.silu), (PROBE, (X,)))
    (engine,) = engines(
        torch_tensorrt.compile(nn.SiLU(), ir="dynamo", arg_inputs=[X.half()], min_block_size=1)
    )
    assert engine.ops == [torch.ops.aten.sigmoid.default, torch.ops.aten.mul.Tensor]
