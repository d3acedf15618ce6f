"""``torch_tensorrt.compile`` with no settings, and what our import leaves as it was."""

import copy

import pytest
import torch
from models import LIMITS, Function, eager, error, exported, linear4bit, mlp, quantize, quantizer
from stock_compile import EngineStandIn, only_partition, stock
from torch import nn
from torch.export import Dim
from zoo import ZOO

import trtquant
from trtquant.backend.torch_trt import torch_tensorrt

pytestmark = pytest.mark.usefixtures("gpu")
X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).half()


def by_dynamo(model, *inputs, **options):
    return torch_tensorrt.dynamo.compile(exported(model, *inputs), arg_inputs=inputs, **options)


@pytest.mark.parametrize("entry", [stock, by_dynamo])
@pytest.mark.slow
def test_our_settings_are_the_defaults_and_the_users_are_kept(entry):
    model = quantize(nn.Linear(64, 64).half(), "fp8", X)
    for given in (model, trtquant.prepare(model)):
        settings = only_partition(entry(given, X)).settings
        assert (settings.min_block_size, settings.max_aux_streams, settings.attn_bias_is_causal) == (
            1,
            0,
            False,
        )
    for streams in (None, 2):
        assert only_partition(entry(model, X, max_aux_streams=streams)).settings.max_aux_streams == streams


def test_a_model_with_nothing_quantized_keeps_the_stock_defaults():
    settings = only_partition(stock(mlp(), X, min_block_size=1)).settings
    assert (settings.max_aux_streams, settings.attn_bias_is_causal) == (None, True)


@pytest.mark.parametrize(
    "name", ["comfy-kitchen FP8", "torchao int8", "bitsandbytes NF4", "bitsandbytes LLM.int8", "quanto int8"]
)
def test_packed_weights_are_prepared(name):
    model = ZOO[name].quantize(mlp(), X)
    compiled = stock(model, X)
    assert only_partition(compiled).ops.count(torch.ops.trtquant.linear.default) == 2
    assert error(compiled(X), eager(model, X)) < ZOO[name].limit


@pytest.mark.parametrize("name", ["comfy-kitchen FP8", "torchao int8"])
def test_a_program_with_packed_weights_is_refused_with_advice(name):
    with pytest.raises(trtquant.TrtQuantError, match=r"export trtquant\.prepare\(model\)"):
        by_dynamo(ZOO[name].quantize(mlp(), X), X)


@pytest.mark.parametrize(
    ("condition", "dim", "refused"),
    [(lambda n: n % 4 == 0, Dim.DYNAMIC(max=16), 7), (lambda n: True, Dim("n", min=2, max=16), 1)],
)
@pytest.mark.slow
def test_the_compiled_module_keeps_the_guards(condition, dim, refused):
    layer = linear4bit(nn.Linear(64, 64).half())
    model = Function(lambda m, x: m.fc(x) * (2 if condition(x.shape[0]) else -1), fc=layer)
    compiled, x = (
        stock(exported(trtquant.prepare(model), X, dynamic_shapes=(({0: dim},),)), X),
        X.repeat(2, 1),
    )
    assert error(compiled(x), eager(model, x)) < LIMITS["nf4"]
    for run in (compiled, compiled.forward, copy.copy(compiled), torch.compile(compiled, backend="eager")):
        with pytest.raises(trtquant.TrtQuantError, match=rf"inputs_0.shape\[0\] is {refused}\."):
            run(x[:refused])


@pytest.mark.parametrize("strict", [True, False])
def test_the_compiled_module_keeps_its_constants_and_can_be_saved(strict, tmp_path):
    model = Function(lambda m, x, scale: m.fc(x) * scale, fc=linear4bit(nn.Linear(64, 64).half()))
    compiled = trtquant.compile(model, (X, 2.0), min_block_size=100)
    with pytest.raises(trtquant.TrtQuantError, match=r"inputs_1 is fixed at 2\.0"):
        copy.deepcopy(compiled)(X, 3.0)
    torch.export.save(exported(compiled, X, 2.0, strict=strict), file := tmp_path / "model.pt2")
    assert error(torch.export.load(file).module()(X, 2.0), eager(model, X, 2.0)) < LIMITS["nf4"]


@pytest.mark.slow
def test_a_strict_export():
    model = quantize(mlp(), "nf4")
    assert error(stock(model, X, strict=True)(X), eager(model, X)) < LIMITS["nf4"]


def test_a_step_counter_is_refused():
    class Counting(nn.Sequential):
        step = 0

        def forward(self, x):
            self.step += 1
            return self[0](x) * self.step

    with pytest.raises(trtquant.TrtQuantError, match="forward changes step"):
        stock(Counting(linear4bit(nn.Linear(64, 64).half())), X)


class Defined(EngineStandIn):
    """Runs the converters, and then the graph itself."""

    def __init__(self, module, inputs, settings, **_):
        super().__init__()
        self.graph_module = module
        interpreter = torch_tensorrt.dynamo.conversion.TRTInterpreter(
            module, inputs, compilation_settings=settings
        )
        interpreter._construct_trt_network_def()
        network = interpreter.ctx.net
        Defined.kinds += [network.get_layer(i).type.name for i in range(network.num_layers)]

    def forward(self, *inputs):
        return self.graph_module(*inputs)


@pytest.fixture
def kinds(gpu, monkeypatch):
    monkeypatch.setattr(torch_tensorrt.dynamo._compiler, "convert_module", Defined)
    monkeypatch.setattr(Defined, "kinds", [], raising=False)
    return Defined.kinds


@pytest.mark.parametrize(
    "compiling",
    [
        lambda model: torch.compile(model, backend="tensorrt", options={"pass_through_build_failures": True}),
        lambda model: stock(model, X, immutable_weights=False),
    ],
    ids=["torch.compile", "refittable"],
)
def test_what_we_cannot_pack_compiles_as_it_does_without_us(kinds, compiling):
    model = quantize(mlp(), "fp8", X)
    with pytest.warns(UserWarning, match="leaves this graph to Torch-TensorRT"), torch.no_grad():
        result = compiling(model)(X)
    assert kinds.count("QUANTIZE") == 4
    assert error(result, eager(model, X)) < LIMITS["fp8"]


def test_there_a_format_that_the_stock_converters_get_wrong_stays_in_pytorch(kinds):
    blocks = {-1: 32, "type": "dynamic", "scale_bits": (4, 3)}
    model = Function(lambda m, x: m.q(x).relu(), q=quantizer("nvfp4", 1.0, block_sizes=blocks))
    with pytest.warns(UserWarning, match="leaves this graph"):
        by_dynamo(model, X, immutable_weights=False)
    assert "ACTIVATION" in kinds
    assert not any("QUANTIZE" in kind for kind in kinds)
