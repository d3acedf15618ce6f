"""One Dynamo trace serves all equal blocks, whichever library quantized them."""

import copy
import pickle

import bitsandbytes as bnb
import modelopt.torch.quantization as mtq
import peft
import pytest
import torch
import transformers
from all_formats import FORMATS, made
from comfy_kitchen.tensor import QuantizedTensor
from denoisers import flux
from diffusers.models.attention_processor import Attention, AttnProcessor
from models import Function, error, mlp, quantizer
from torch import nn
from torch.utils import _pytree as pytree
from zoo import EIGHT_BIT, FP8, NVFP4, ZOO, comfy, modelopt, reference

import trtquant
from trtquant.blocks.generic import make_generic
from trtquant.compiler.prepare import prepare
from trtquant.core.errors import InputError
from trtquant.core.options import Options
from trtquant.ops import library as ops
from trtquant.ops.modules import PackedWeight
from trtquant.ops.spec import ActivationSpec, LayerSpec, read_spec

OPTIONS = Options(target="sm120")
ROUNDING = 1e-4
"""In float32, where trtquant rounds to the same codes as the source."""


def call(block, *args, **kwargs):
    return block.forward(*args, **kwargs)


class Traces:
    """Calls blocks through Dynamo, keeps the graphs, and runs them in PyTorch."""

    def __init__(self, mode=torch.no_grad):
        torch._dynamo.reset_code(call.__code__)
        self.graphs, self._mode = [], mode
        self._compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=self._record)

    def _record(self, module, inputs):
        module.graph.eliminate_dead_code()
        module.recompile()
        self.graphs.append(module.graph)
        return module.forward

    def __call__(self, block, *args, **kwargs):
        with self._mode(), torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, specialize_float=True):
            return self._compiled(block, *args, **kwargs)

    def names(self):
        """The layers' names in the one graph, which must take every packed tensor as an input."""
        (graph,), names = self.graphs, set()
        for node in graph.nodes:
            assert node.op != "get_attr"
            assert getattr(node.target, "namespace", "aten") in ("aten", "trtquant")
            if node.target in ops.QUANTIZED:
                is_input = node.target is ops.QUANTIZE
                names.add(read_spec(node.args[-1], ActivationSpec if is_input else LayerSpec).name)
                for part in () if is_input else node.args[node.target is ops.LINEAR]:
                    assert part.op == "placeholder"
                    assert all(type(size) is int for size in part.meta["example_value"].shape)
        return names

    def count(self, op):
        return sum(node.target is op for node in self.graphs[0].nodes)


def tensors(result):
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def traced(model, path, *inputs, limit=ROUNDING, start=0, suffix=""):
    """Checks that one trace serves the blocks under ``path``, and that the model equals its source."""
    prepared = prepare(model, OPTIONS, for_blocks=True)
    assert type(prepared.module) is type(model)
    blocks, calls = list(prepared.module.get_submodule(path).named_children())[start:], []
    hooks = [
        block.register_forward_hook(lambda _, *seen: calls.append(seen), with_kwargs=True)
        for _, block in blocks
    ]
    with torch.no_grad():
        actual = tensors(prepared.module(*inputs))[0]
    assert error(actual, tensors(reference(model, *inputs))[0]) < limit
    for hook in hooks:
        hook.remove()
    traces = Traces()
    for (_, block), (args, kwargs, before) in zip(blocks, calls, strict=True):
        make_generic(block)
        # Dynamo also guards on whether an input is a view.
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        torch.testing.assert_close(tensors(traces(block, *args, **kwargs)), tensors(before), rtol=0, atol=0)
    rows = {row.name + suffix for row in prepared.layers}
    assert traces.names()
    assert {f"{path}.{block}.{name}" for block, _ in blocks for name in traces.names()} <= rows
    return traces


def chain(make):
    return Function(lambda m, x: m.blocks(x), blocks=nn.Sequential(*(make() for _ in range(3))))


@pytest.mark.slow
@pytest.mark.parametrize(("number", "name"), list(enumerate(FORMATS)), ids=list(FORMATS))
def test_every_format(number, name, tmp_path):
    x = torch.randn(8, 256).to(FORMATS[name].dtype)
    inputs, pairs = [x, x * 0.75, x * 0.5], []
    for i, x in enumerate(inputs):
        (tmp_path / str(i)).mkdir()
        pairs.append(made(name, tmp_path / str(i), x))
    prepared = prepare(nn.ModuleList(model for model, _ in pairs), OPTIONS, for_blocks=True)
    traces = Traces(torch.inference_mode if number % 2 else torch.no_grad)
    for block, (_, source), x in zip(prepared.module, pairs, inputs, strict=True):
        with torch.no_grad():
            before = block(x)
            make_generic(block)
            assert torch.equal(block(x), before)
        assert torch.equal(traces(block, x), before)
        assert error(before, reference(source, x)) < FORMATS[name].limit
    assert traces.names() >= {"0", "2"}
    assert (traces.count(ops.LINEAR), traces.count(ops.DEQUANTIZE)) == (2, 0)


def tiny_flux():
    model = flux(num_layers=2, num_single_layers=0, attention_head_dim=64, axes_dims_rope=(16, 24, 24))
    rows, time = [torch.randn(1, 8, 64), torch.randn(1, 4, 64), torch.randn(1, 64)], torch.tensor([0.5])
    return model, "transformer_blocks", (*rows, time, torch.rand(8, 3), torch.rand(4, 3), time), 0


def tiny_qwen3(attention="sdpa"):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attn_implementation": attention}
    config = transformers.Qwen3Config(vocab_size=32, use_cache=False, initializer_range=0.1, **sizes, **heads)
    return transformers.Qwen3Model(config).eval(), "layers", (torch.arange(8)[None],), 0


def tiny_t5():
    """Its first block differs from the others, since it computes the position bias."""
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 3, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, feed_forward_proj="gated-gelu", **sizes)
    return transformers.T5EncoderModel(config).eval(), "encoder.block", (torch.arange(8)[None],), 1


def by_modelopt(model, inputs, config, *entries):
    settings = copy.deepcopy(getattr(mtq, config))
    settings["quant_cfg"] += entries
    with torch.no_grad():
        return mtq.quantize(model, settings, lambda m: m(*inputs))


def fp8(pattern, **changes):
    return {"quantizer_name": pattern, "cfg": {"num_bits": (4, 3), "axis": None} | changes, "enable": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "config"),
    [
        (tiny_flux, "NVFP4_DEFAULT_CFG"),
        (tiny_flux, "INT8_SMOOTHQUANT_CFG"),
        (tiny_qwen3, "INT4_AWQ_CFG"),
        (tiny_t5, "FP8_DEFAULT_CFG"),
    ],
)
def test_real_blocks_from_modelopt(make, config):
    model, path, inputs, start = make()
    traces = traced(by_modelopt(model, inputs, config), path, *inputs, start=start)
    assert (traces.count(ops.QUANTIZE), traces.count(ops.DEQUANTIZE)) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("make", [tiny_flux, tiny_qwen3, lambda: tiny_qwen3("eager"), tiny_t5])
def test_fp8_attention_from_modelopt(make):
    model, path, inputs, start = make()
    model = by_modelopt(model, inputs, "FP8_DEFAULT_CFG", fp8("*[qkv]_bmm_quantizer"))
    assert traced(model, path, *inputs, start=start).count(ops.QUANTIZE) == 3


@pytest.mark.slow
def test_attention_that_modelopt_quantizes_at_its_matmuls():
    model, x = (
        chain(lambda: Attention(32, heads=2, dim_head=16, processor=AttnProcessor())),
        torch.randn(1, 8, 32),
    )
    entries = map(fp8, ("*_bmm_quantizer", "*softmax_quantizer", "*bmm2_output_quantizer"))
    assert traced(by_modelopt(model, [x], "FP8_DEFAULT_CFG", *entries), "blocks", x).count(ops.QUANTIZE) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "name", "limit"),
    [
        (tiny_qwen3, "bitsandbytes NF4, nested", ROUNDING),
        (tiny_t5, "bitsandbytes LLM.int8", EIGHT_BIT),
        (tiny_t5, "quanto int4", ROUNDING),
        (tiny_flux, "torchao int8, dynamic", EIGHT_BIT),
    ],
)
def test_real_blocks_from_other_libraries(make, name, limit):
    model, path, inputs, start = make()
    traces = traced(ZOO[name].quantize(model, None), path, *inputs, start=start, limit=limit)
    assert traces.count(ops.DEQUANTIZE) == 0


def test_an_llm_int8_weight_has_the_dtype_of_its_model():
    """T5 casts a layer's input to its weight's dtype, and its activations overflow float16."""
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64, bias=False)).bfloat16()
    model = ZOO["bitsandbytes LLM.int8"].quantize(model, None)
    assert trtquant.prepare(model, target="sm120")[1].weight.dtype == torch.bfloat16


def convolutional():
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.LayerNorm(16), nn.Linear(16, 16))


@pytest.mark.slow
@pytest.mark.parametrize(
    "quantize",
    [
        ZOO["quanto int8, int8 activations"].quantize,
        modelopt("INT8_DEFAULT_CFG"),
        modelopt("NVFP4_DEFAULT_CFG"),
        lambda model, x: by_modelopt(model, [x], "FP8_DEFAULT_CFG", fp8("*output_quantizer", axis=1)),
    ],
    ids=["quanto", "INT8", "NVFP4", "outputs by channel"],
)
def test_convolutions_and_norms(quantize):
    x = torch.randn(2, 8, 4, 16)
    traces = traced(quantize(chain(convolutional), x), "blocks", x, limit=EIGHT_BIT)
    assert traces.names() >= {"0", "2"}
    assert traces.count(ops.QUANTIZE)


@pytest.mark.slow
def test_a_layer_that_was_disabled_after_smoothing():
    x = torch.randn(8, 64) * torch.logspace(-1, 1, 64)
    model = modelopt("INT8_SMOOTHQUANT_CFG")(chain(lambda: mlp(dtype=x.dtype)), x)
    mtq.disable_quantizer(model, "blocks.*.0.*")
    assert traced(model, "blocks", x).names() == {"2"}


@pytest.mark.slow
def test_a_layer_that_multihead_attention_never_calls():
    def block():
        return Function(
            lambda m, x: m.fc(m.mha(x, x, x)[0]), mha=nn.MultiheadAttention(32, 2), fc=nn.Linear(32, 32)
        )

    x = torch.randn(8, 2, 32)
    assert traced(modelopt("FP8_DEFAULT_CFG")(chain(block), x), "blocks", x).names() == {"fc"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["bitsandbytes NF4", "ModelOpt FP8", "quanto int8", "comfy-kitchen FP8, from_float"]
)
def test_an_adapter_that_is_not_merged(name):
    x = torch.randn(8, 64)
    model = ZOO[name].quantize(chain(lambda: mlp(dtype=x.dtype)), x)
    config = peft.LoraConfig(r=4, target_modules=r"blocks\.\d\.0", init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, model).eval()
    prepared = prepare(model, OPTIONS, for_blocks=True).module
    traces = Traces()
    for i, block in enumerate(prepared.blocks):
        make_generic(block)
        assert error(traces(block, x), reference(model.blocks[i], x)) < ROUNDING
    assert traces.names() >= {"0.base_layer", "2"}


@pytest.mark.slow
def test_a_weight_that_is_read_outside_its_layer():
    """W4A8 has a multiplier and two calibrated scales, and such a read needs only the last of them."""

    def forward(m, x):
        return m.fc(x) + nn.functional.linear(x, m.fc.weight)

    x = torch.randn(8, 128)
    model = modelopt("W4A8_AWQ_BETA_CFG")(chain(lambda: Function(forward, fc=nn.Linear(128, 128))), x)
    blocks, traces = prepare(model, OPTIONS, for_blocks=True).module.blocks, Traces()
    for block in blocks:
        before = block(x)
        make_generic(block)
        assert torch.equal(traces(block, x), before)
    assert traces.names() == {"fc", "fc.weight"}


@pytest.mark.slow
def test_a_block_whose_own_code_calls_from_float():
    def forward(m, x):
        return m.fc(QuantizedTensor.from_float(x, FP8))

    x = torch.randn(8, 64)
    model = comfy(FP8)(chain(lambda: Function(forward, fc=nn.Linear(64, 64))), x)
    blocks, traces = prepare(model, OPTIONS, for_blocks=True).module.blocks, Traces()
    for i, block in enumerate(blocks):
        assert error(block(x), reference(model.blocks[i], x)) < ROUNDING  # As it would run outside a block.
        make_generic(block)
        assert error(traces(block, x), reference(model.blocks[i], x)) < ROUNDING
    assert traces.names() == {"fc", "input"}


def calling_bitsandbytes(function, name):
    return ZOO[name].quantize(chain(lambda: Function(function, fc=nn.Linear(64, 64))), None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bitsandbytes NF4", "bitsandbytes NF4, nested"])
def test_a_block_whose_own_code_calls_matmul_4bit(name):
    def forward(m, x):
        return bnb.matmul_4bit(x, m.fc.weight.t(), m.fc.weight.quant_state, bias=m.fc.bias)

    traces = traced(calling_bitsandbytes(forward, name), "blocks", torch.randn(8, 64), suffix=".weight")
    assert (traces.count(ops.LINEAR), traces.count(ops.DEQUANTIZE)) == (1, 0)


def test_bitsandbytes_never_takes_a_dequantized_weight_for_codes():
    def forward(m, x):
        return x @ bnb.functional.dequantize_4bit(m.fc.weight, m.fc.weight.quant_state)

    prepared = prepare(calling_bitsandbytes(forward, "bitsandbytes NF4"), OPTIONS, for_blocks=True).module
    with pytest.raises(InputError, match=r"blocks\.0\.fc: .* Call F\.linear"):
        prepared(torch.randn(8, 64))


def test_a_prepared_model_can_be_pickled():
    x = torch.randn(8, 64)
    prepared = prepare(ZOO["quanto int8"].quantize(mlp(dtype=x.dtype), x), OPTIONS).module
    assert torch.equal(pickle.loads(pickle.dumps(prepared))(x), prepared(x))


def test_half_does_not_round_a_scale_and_a_generic_block_can_be_prepared_again():
    model, x = nn.Sequential(quantizer("fp8", 3.14159)), torch.randn(8, 64).half()
    block = prepare(model, OPTIONS, for_blocks=True).module
    make_generic(block)
    before = block(x)
    assert error(before, reference(model, x)) < 0.002
    assert torch.equal(block.half()(x), before)
    assert not block.state_dict()
    assert torch.equal(prepare(block, OPTIONS).module(x), before)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (fp8("*p_bmm_quantizer"), r"layers\.1\.self_attn: .* Disable p_bmm_quantizer"),
        (
            fp8("*k_bmm_quantizer", rotate=True),
            r"layers\.1\.self_attn\.k_bmm_quantizer: .* rotation .* disable",
        ),
    ],
)
def test_quantizers_that_a_block_cannot_hold(entry, message):
    model, _, inputs, _ = tiny_qwen3()
    mtq.set_quantizer_by_cfg(by_modelopt(model, inputs, "FP8_DEFAULT_CFG"), [entry])
    for layer in model.layers:
        layer.self_attn.p_bmm_quantizer.amax = layer.self_attn.k_bmm_quantizer.amax = torch.tensor(1.0)
    block = prepare(model, OPTIONS, for_blocks=True).module.layers[1]
    with pytest.raises(InputError, match=message):
        make_generic(block)


def test_an_adapter_that_modelopt_quantizes_together_with_its_layer():
    x = torch.randn(8, 64)
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), mlp(dtype=x.dtype)).eval()
    block = prepare(modelopt("FP8_DEFAULT_CFG")(model, x), OPTIONS, for_blocks=True).module
    with pytest.raises(InputError, match=r"0: a block cannot hold .* Merge any adapter"):
        make_generic(block)


def test_the_cache_stays_on_and_the_source_stays_as_it_was():
    model, _, inputs, _ = tiny_qwen3()
    model = by_modelopt(model, inputs, "FP8_DEFAULT_CFG", fp8("*[kv]_bmm_quantizer"))
    model.config.use_cache, before = True, (repr(model), reference(model, *inputs)[0])
    prepared = prepare(model, OPTIONS, for_blocks=True)
    make_generic(prepared.module.layers[0])
    assert prepared.module(*inputs).past_key_values.get_seq_length() == 8
    assert not any("use_cache" in note for note in prepared.notes)
    assert repr(model) == before[0]
    assert torch.equal(reference(model, *inputs)[0], before[1])


@pytest.mark.parametrize("dead", [0, 0x77], ids=["zeros", "other codes"])
def test_an_nvfp4_weight_has_no_block_scale_of_zero(dead):
    layer = nn.Linear(64, 128, bias=False)
    layer.weight.data[3] = 0
    source = comfy(NVFP4)(nn.Sequential(layer), None)[0].weight
    source._qdata[3] = dead
    assert not source._params.block_scale.view(torch.uint8).all()
    (holder,) = (m for m in trtquant.prepare(layer, target="sm120").modules() if isinstance(m, PackedWeight))
    weight = holder.found().layer.weight
    assert weight.decoded_scales().all()
    assert weight.high_first
    assert (weight.codes.data_ptr() == source._qdata.data_ptr()) == (dead == 0)
    torch.testing.assert_close(weight.decode(), source.dequantize())
