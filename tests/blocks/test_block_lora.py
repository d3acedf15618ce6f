"""Adapters on blocks. An effect is the output less the base output, and the expected one is PEFT's."""

import copy
import functools

import denoisers
import diffusers
import peft
import pytest
import torch
from adapters import LIMIT, adapted, saved_stack, state_of
from models import eager, error, quantize
from torch import nn
from transformers_zoo import MODELS, randomize

import trtquant
from trtquant.accuracy.modelopt_in_pytorch import QuantizersInPyTorch
from trtquant.blocks import runner
from trtquant.blocks.model import BlockModel
from trtquant.blocks.offload_weights import _Copy
from trtquant.runtime.executor import Executor

pytestmark = pytest.mark.slow
WIDTH = 256
X = torch.randn(2, 16, WIDTH, generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.modulation = nn.LayerNorm(WIDTH), nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x) + self.modulation).relu())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def stack():
    return randomize(Stack().eval())


def blocks(model, *inputs, **options):
    return trtquant.compile_blocks(model, inputs, target="sm120", simulate=True, **options)


def same_effect(actual, expected, base):
    return error(actual - base, expected - base) < LIMIT


@functools.cache
def shared():
    return (model := stack()), blocks(model)


@pytest.fixture
def pair():
    yield shared()
    trtquant.set_lora(shared()[1], None)


@pytest.fixture
def traces(monkeypatch):
    made, init = [], runner.Runner.__init__
    monkeypatch.setattr(runner.Runner, "__init__", lambda *args: made.append(args[2]) or init(*args))
    return made


@pytest.fixture
def calls(monkeypatch):
    """The executor and the number of inputs outside ``fixed``, for each run of an engine."""
    seen, call = [], Executor.__call__
    monkeypatch.setattr(Executor, "__call__", lambda e, x, *r: seen.append((e, len(x))) or call(e, x, *r))
    return seen


def test_one_more_trace_and_plan_serve_every_adapter_and_none_runs_without_one(traces, calls):
    model = stack()
    before, fast = copy.deepcopy(model.state_dict()), blocks(model)
    base, plain = fast(X), calls[0][0]
    for rank, targets in ((4, "all-linear"), (1, ["up"]), (40, r"blocks\.[12]\.down|head"), (1024, ["0.up"])):
        tuned = adapted(model, r=rank, lora_alpha=rank / 2, target_modules=targets)
        trtquant.set_lora(fast, state_of(tuned), alpha=rank / 2)
        assert same_effect(fast(X), eager(tuned, X), base)
    assert [executor is plain for executor, _ in calls[-4:]] == [False, True, True, True]
    report = trtquant.inspect(fast)
    assert "LoRA adapters are set on blocks.0.up, with a rank of up to 1024." in report.notes
    assert (len(traces), len(report.plans), len(traces[1].sizes) - len(traces[0].sizes)) == (2, 2, 1)
    assert fast.state_dict().keys() == before.keys()

    trtquant.set_lora(other := blocks(stack()), state_of(tuned), alpha=2)
    with torch.inference_mode():
        other(X.clone())
    assert [plan.built for plan in trtquant.inspect(other).plans] == [False, False]
    del traces[2:]

    trtquant.set_lora(fast, None)
    assert fast(X).equal(base)
    assert [executor for executor, _ in calls[-4:]] == [plain] * 4
    assert len(traces) == 2
    assert not any("LoRA" in note for note in trtquant.inspect(fast).notes)
    assert list(map(type, fast.modules())) == list(map(type, model.modules()))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_files_stack_and_stay_after_an_error(pair, tmp_path):
    model, fast = pair
    tuned, given, strengths = saved_stack(model, tmp_path, r=7, target_modules=["down"])
    base = fast(X)
    trtquant.set_lora(fast, given, strengths)
    assert same_effect(stacked := fast(X), eager(tuned, X), base)

    for wrong, message in (
        ({"blocks.9.norm.diff": torch.ones(WIDTH)}, r"blocks\.9\.norm\.diff: the model has none of"),
        ({"head.diff_b": torch.ones(3)}, r"head\.diff_b: .* \[3\], but the model's is \[256\]"),
        ({"head.diff_b": torch.full((WIDTH,), torch.nan)}, r"head\.bias: .* NaN"),
        ({"head.diff_b": torch.ones(WIDTH, dtype=torch.int8)}, "holds no floats"),
    ):
        with pytest.raises(trtquant.TrtQuantError, match=message):
            trtquant.set_lora(fast, [tmp_path, wrong])
    assert fast(X).equal(stacked)
    assert BlockModel.of(fast).adapters == (given, strengths, None)
    trtquant.set_lora(fast, [])
    assert BlockModel.of(fast).adapters is None


DIFFERENCES = {
    "diffusion_model.blocks.0.norm.diff": "blocks.0.norm.weight",
    "lora_unet_blocks_3_norm.diff_b": "blocks.3.norm.bias",
    "blocks.1.norm.w_norm": "blocks.1.norm.weight",
    "blocks.1.modulation.diff": "blocks.1.modulation",
    "blocks.2.diff_m": "blocks.2.modulation",
    "blocks.3.up.diff": "blocks.3.up.weight",
    "head.diff_b": "head.bias",
}


def changed(model, names, strength):
    """Random differences, and a copy of the model to which they were added."""
    merged, state = copy.deepcopy(model), {}
    for key, name in names.items():
        state[key] = torch.randn_like(merged.get_parameter(name)) / 8
        merged.get_parameter(name).data += strength * state[key]
    return state, merged


def test_differences_are_inputs_of_the_same_plan(pair, calls):
    model, fast = pair
    base, source = fast(X), eager(model, X)
    for names in (DIFFERENCES, dict(list(DIFFERENCES.items())[::2])):
        state, merged = changed(model, names, 0.75)
        trtquant.set_lora(fast, [state, state], [0.25, 0.5])
        assert same_effect(fast(X), eager(merged, X), base)
    assert len({executor for executor, _ in calls}) == 1
    assert eager(model, X).equal(source)
    trtquant.set_lora(fast, None)
    assert [x.data_ptr() for x in fast.parameters()] == [x.data_ptr() for x in model.parameters()]


def test_pefts_bias_on_the_up_matrix(pair, tmp_path):
    model, fast = pair
    (tuned := adapted(model, lora_bias=True)).save_pretrained(tmp_path)
    base = fast(X)
    trtquant.set_lora(fast, tmp_path)
    assert same_effect(fast(X), eager(tuned, X), base)


@pytest.mark.parametrize("budget", [1_800_000, 10**8])
def test_with_offload(budget, traces, calls, monkeypatch):
    model, uploads, upload = stack(), [], _Copy.__init__
    monkeypatch.setattr(_Copy, "__init__", lambda c, x, d: uploads.append(x.shape) or upload(c, x, d))
    fast = blocks(model, offload=budget)
    base, is_streamed = fast(X), budget < 10**8
    for rank in (4, 48, 8, 48) if is_streamed else (4, 80, 96):
        state, merged = changed(model, {"blocks.3.norm.diff": "blocks.3.norm.weight"}, 1)
        tuned = adapted(merged, r=rank, lora_alpha=rank, target_modules=["up"])
        uploads.clear()
        trtquant.set_lora(fast, [state_of(tuned), state], alpha=rank)
        assert same_effect(fast(X), eager(tuned, X), base)
        assert (WIDTH, WIDTH) not in uploads
    assert any("copied there" in note for note in trtquant.inspect(fast).notes) == is_streamed
    assert {count for _, count in calls} == {1}  # No tensor of a slot is given to record_stream.
    trtquant.set_lora(fast, None)
    assert fast(X).equal(base)
    assert len(traces) == 2


def test_adapters_follow_a_cast_before_and_after(traces):
    model, x = stack(), X[:, :2]
    state, merged = changed(model, {"blocks.0.norm.diff": "blocks.0.norm.weight"}, 1)
    tuned, fast = adapted(merged, lora_alpha=16), blocks(model)
    trtquant.set_lora(fast, [state_of(tuned), state], alpha=16)
    assert same_effect(fast.half()(x.half()).float(), eager(tuned, x), eager(model, x))
    trtquant.set_lora(fast.to("cpu"), [state_of(tuned), state], alpha=16)
    assert same_effect(fast(x.half()).float(), eager(tuned, x), eager(model, x))
    assert len(traces) == 1
    trtquant.set_lora(fast, None)
    assert fast.blocks[0].norm.weight.equal(model.blocks[0].norm.weight.half())


def test_fp8_stays_fused_in_a_plan_that_was_built_ahead_of_time(tmp_path):
    x = X.half()
    with QuantizersInPyTorch():
        model = quantize(stack().half(), "fp8", x)
    fast = blocks(model, x, lora_rank=4, lora_layers="blocks", cache=tmp_path)
    ahead = trtquant.inspect(fast)
    assert [plan.built for plan in ahead.plans] == [True, True]
    assert [row.fused for row in ahead.layers if row.name.startswith("blocks")] == [True] * 8

    assert {row.bytes_written for row in ahead.layers if row.name.startswith("blocks")} == {0}
    assert ahead.plans[1].kernels <= ahead.plans[0].kernels + 2 * 2 + 2  # The matrices are not copied either.

    # Only the last layer gets one, since a later quantizer would turn rounding into other codes.
    tuned = adapted(model, r=24, target_modules=["3.down"], lora_alpha=48)
    base, last = [], []
    for module, seen in ((fast, base), (tuned.base_model.model, last)):
        module.blocks[3].register_forward_hook(lambda _, args, y, seen=seen: seen.append((args[0], y)))
    fast(x)
    trtquant.set_lora(fast, state_of(tuned), alpha=48)
    fast(x)
    (given, without), (_, actual) = base
    expected = eager(tuned.base_model.model.blocks[3], given) - eager(model.blocks[3], given)
    assert error(actual - without, expected) < LIMIT
    assert len(trtquant.inspect(fast).plans) == 2
    with pytest.raises(trtquant.TrtQuantError, match=r"head: .* did not leave the layer out"):
        trtquant.set_lora(fast, state_of(adapted(model, target_modules=["head"])), alpha=2)


def test_flux_in_nf4_with_its_original_names(tmp_path):
    dense = randomize(denoisers.flux())
    names = ["transformer_blocks.0.attn.norm_added_k.weight", "single_transformer_blocks.0.proj_mlp.bias"]
    names += ["norm_out.linear.bias"]
    differences, merged = changed(dense, dict(zip(names, names, strict=True)), 1)
    model, kwargs = quantize(copy.deepcopy(dense), "nf4"), MODELS["flux"].call(dense, 0, 5)[1]
    targets = ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp", "norm_out.linear"]
    tuned = adapted(quantize(merged, "nf4"), target_modules=targets, lora_alpha=4)
    down, ups = (
        torch.randn(4, 128) / 8,
        {key: torch.zeros(len(x), 4) for key, x in dense.state_dict().items()},
    )
    for name, layer in tuned.base_model.model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.lora_A.default.weight.data = down
            ups[f"{name}.weight"] = layer.lora_B.default.weight.detach()
    state = {}
    for key, up in denoisers.flux_in_original_names(ups).items():
        name = f"lora_unet_{key.removesuffix('.weight').replace('.', '_')}"
        state |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up} if up.any() else {}
    zeros = {key: torch.zeros_like(x) for key, x in dense.state_dict().items()}
    for key, x in denoisers.flux_in_original_names(zeros | differences).items():
        name, _, last = key.rpartition(".")
        state[f"diffusion_model.{name}.{'diff_b' if last == 'bias' else 'diff'}"] = x

    fast = blocks(model)
    trtquant.set_lora(fast, state)
    assert same_effect(fast(**kwargs)[0], eager(tuned, **kwargs)[0], eager(model, **kwargs)[0])
    with pytest.raises(trtquant.TrtQuantError, match="set_lora as strength="):
        fast(**kwargs | {"joint_attention_kwargs": {"scale": 0.5}})


@pytest.mark.parametrize("format", [None, "nf4"])
def test_diffusers_loaders_point_to_set_lora(format, tmp_path):
    model = denoisers.flux()
    state = state_of(adapted(model, target_modules=["to_q"]).base_model.model)
    state = {f"transformer.{key}": x for key, x in state.items()}
    fast = blocks(quantize(model, format) if format else model)
    parts = ("scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    pipe = diffusers.FluxPipeline(transformer=fast, **dict.fromkeys(parts))
    for load in (fast.load_lora_adapter, pipe.load_lora_weights):
        with pytest.raises(trtquant.TrtQuantError, match=r"trtquant\.set_lora"):
            load(state)
    torch.save(fast.state_dict(), tmp_path / "state")
    assert torch.load(tmp_path / "state", weights_only=True)._metadata


def test_wans_norms_and_tables_in_their_original_names():
    model = randomize(denoisers.wan())
    names = [name for name, x in model.named_parameters() if x.ndim == 1 or "table" in name]
    differences, merged = changed(model, dict(zip(names, names, strict=True)), 1)
    state = {
        f"diffusion_model.{key.removesuffix('.weight')}.diff".replace(".bias.diff", ".diff_b"): x
        for key, x in denoisers.wan_in_original_names(differences).items()
    }
    trtquant.set_lora(fast := blocks(model), state)
    torch.testing.assert_close(fast.state_dict(), merged.state_dict())


@pytest.mark.parametrize(
    "options",
    [{"stride": (2, 3), "padding": (1, 0), "dilation": (1, 2)}, {"padding": 1}],
)
def test_a_traced_convolution_gets_its_branch_as_matmuls(options):
    model, x = nn.Sequential(nn.Sequential(nn.Conv2d(4, 6, (3, 2), **options))), torch.randn(2, 4, 9, 8)
    tuned, fast = adapted(model, target_modules=["0.0"]), blocks(model, blocks="0")
    trtquant.set_lora(fast, state_of(tuned), alpha=2)
    traced = torch.compile(lambda layer: layer(x), fullgraph=True, backend="eager")
    torch.testing.assert_close(traced(fast[0][0]), eager(tuned, x))


def test_a_layer_that_its_owner_never_calls_is_refused():
    model = denoisers.flux()
    state = state_of(adapted(model, target_modules=["to_q"]))
    model.fuse_qkv_projections()
    with pytest.raises(trtquant.TrtQuantError, match=r"attn\.to_q.*this layer takes no adapter"):
        trtquant.set_lora(blocks(model), state, alpha=2)


def test_other_objects():
    model = quantize(nn.Sequential(nn.Linear(WIDTH, WIDTH)), "nf4")
    tuned = adapted(model, target_modules=["0"])
    lowered = trtquant.lower(model, (X,), lora_rank=4, target="sm120")
    trtquant.set_lora(lowered, state_of(tuned), 0.5, alpha=4)
    assert same_effect(lowered.simulate(X), eager(tuned, X), eager(model, X))
    with pytest.raises(trtquant.TrtQuantError, match="this Sequential is not a model that compile_blocks"):
        trtquant.set_lora(model, None)
    with pytest.raises(trtquant.TrtQuantError, match="absent matches no layer"):
        blocks(stack(), lora_layers="absent")
