"""The node, against the stand-in for ComfyUI. Expected values come from the same model without the node."""

import copy
import functools
import gc
import importlib
import json
import sys
import weakref
from pathlib import Path

import comfy_kitchen
import comfyui_node
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor, TensorCoreAWQW4A16Layout
from comfyui_node import node
from models import error
from torch import nn

from trtquant.core.errors import InputError
from trtquant.core.target import Target

WIDTH, SAME = 64, 1e-5
FP8, INT8, NVFP4 = "TensorCoreFP8Layout", "TensorWiseINT8Layout", "TensorCoreNVFP4Layout"
ROTATED = {"per_channel": True, "convrot": True, "convrot_groupsize": 16}
X = torch.randn(1, 5, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def comfy():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(comfyui_node.__file__).with_name("comfyui_stand_in"))
        for name in ("ops", "utils", "model_patcher", "ldm.modules.attention"):
            importlib.import_module(f"comfy.{name}")
        yield sys.modules["comfy"]
        for name in [name for name in sys.modules if name.partition(".")[0] == "comfy"]:
            del sys.modules[name]


class Denoiser(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x, options):
        for index, block in enumerate(self.blocks):
            x = block(x, transformer_options=options | {"block": ("middle", 0), "block_index": index})
        return x


class Block(nn.Module):
    """As ComfyUI's do, it adds to its input in place, and reads one layer's weight without calling it."""

    def __init__(self, comfy):
        super().__init__()
        self.ops, self.attention = comfy.ops, comfy.ldm.modules.attention
        self.norm = comfy.ops.RMSNorm(WIDTH)
        self.up, self.down = comfy.ops.Linear(WIDTH, WIDTH), comfy.ops.Linear(WIDTH, WIDTH, INT8, ROTATED)

    def forward(self, x, transformer_options):
        h = self.up(self.norm(x))[:, None]
        for patch in transformer_options.get("patches", {}).get("attn1_patch", ()):
            h = patch(h)
        h = self.attention.optimized_attention(h, h, h, transformer_options=transformer_options)[:, 0]
        x += self.ops.linear_input_act(self.down, h, "gelu_tanh") * transformer_options.get("gain", 1)
        return x


class Apart(nn.Module):
    """Every layer gets the same input, so that one's rounding cannot move another's."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, transformer_options):
        return torch.stack([layer(x) for layer in self.layers])


def patcher(comfy, *blocks):
    return comfy.model_patcher.ModelPatcher(Denoiser(*blocks))


@pytest.fixture(scope="module")
def model(comfy):
    """The tests share it, and with it the traces and the networks."""
    torch.manual_seed(0)
    return patcher(comfy, Block(comfy), Block(comfy))


def lora():
    changes = {f"blocks.{i}.{n}": torch.randn(WIDTH, WIDTH) / 20 for i in "01" for n in ("up", "down")}
    return changes | {"blocks.0.norm": torch.randn(WIDTH) / 10}


def with_lora(model, changes):
    clone = model.clone()
    clone.loras.append(changes)
    return clone


def doubled(x):
    return 2 * x


@pytest.mark.slow
@pytest.mark.parametrize("offloaded", [(), ("blocks.0.down", "blocks.0.norm", "blocks.1.up")])
def test_a_lora_counts_once_before_the_node_after_it_and_as_a_hook(model, offloaded, engine_calls):
    first, second, hook = lora(), lora(), lora()
    expected = with_lora(with_lora(model, first), second).sample(X, offloaded, hook)
    assert error(expected[0], expected[1]) > 0.05
    assert error(with_lora(model, first).sample(X, offloaded, hook), expected) > 0.05
    fast = with_lora(node(with_lora(model, first)), second)
    assert error(fast.sample(X, offloaded, hook), expected) < SAME
    # Only a layer that ComfyUI patches at each call is dense.
    assert [torch.uint8 in dtypes for dtypes in engine_calls] == [not offloaded, True] * 2


def test_the_model_that_came_in_is_left_as_it_was(comfy, model, engine_calls):
    cast, attributes = comfy.ops.cast_bias_weight, set(vars(model.model.diffusion_model.blocks[0]))
    fast = node(node(model))
    actual = fast.sample(X)
    assert error(actual, model.sample(X)) < SAME
    assert len(engine_calls) == 4
    assert set(vars(model.model.diffusion_model.blocks[0])) == attributes
    assert comfy.ops.cast_bias_weight is cast
    assert not fast.is_dynamic
    assert fast.required - model.required == 4 * (2 * WIDTH * WIDTH + 3 * WIDTH)


def awq(layer):
    parts = {"scale": torch.rand(2, WIDTH) / 20, "zeros": torch.randn(2, WIDTH) / 20, "group_size": 32}
    params = TensorCoreAWQW4A16Layout.Params(**parts, orig_dtype=torch.float32, orig_shape=(WIDTH, WIDTH))
    codes = torch.randint(-128, 128, (WIDTH, WIDTH // 2), dtype=torch.int8)
    layer.layout_type = "TensorCoreAWQW4A16Layout"
    layer.weight = nn.Parameter(QuantizedTensor(codes, layer.layout_type, params), requires_grad=False)
    return layer


@pytest.mark.slow
def test_each_kind_of_layer_stays_packed_and_computes_what_it_did(comfy, engine_calls, monkeypatch, warned):
    monkeypatch.setattr(comfy.model_management, "has_fp8", True)
    mixed, older = (functools.partial(cls, WIDTH, WIDTH) for cls in (comfy.ops.Linear, comfy.ops.OlderLinear))
    with_zeros = mixed(NVFP4)
    with_zeros.store(with_zeros.floats() * (torch.arange(WIDTH) >= 16))
    layers = {
        "fp8": mixed(FP8),
        "fp8 calibrated": mixed(FP8, input_scale=torch.tensor(0.013)),
        "fp8 in full precision": mixed(FP8, _full_precision_mm=True),
        "nvfp4 with blocks of zeros": with_zeros,
        "nvfp4 smoothed": mixed(NVFP4, input_scale=torch.tensor(0.003), pre_quant_scale=torch.rand(WIDTH)),
        "mxfp8": mixed("TensorCoreMXFP8Layout"),
        "int8": mixed(INT8),
        "rotated int8 in full precision": mixed(INT8, ROTATED, _full_precision_mm=True),
        "awq": awq(mixed()),
        "cast e5m2": older(torch.float8_e5m2),
        "fast fp8": older(scale_weight=None, scale_input=None),
        "scaled fp8": older(scale_weight=torch.tensor(0.7), scale_input=torch.tensor(0.013)),
    }
    model = patcher(comfy, Apart(*layers.values()))
    actual, expected = node(model).sample(X)[0], model.sample(X)[0]
    assert not warned
    assert [name for name, *pair in zip(layers, actual, expected, strict=True) if error(*pair) > SAME] == []
    assert engine_calls[0].count(torch.uint8) >= len(layers)


@pytest.mark.slow
def test_quantize_inputs_rounds_the_inputs_of_weight_only_layers(comfy, model, engine_calls, warned):
    layer = comfy.ops.Linear(WIDTH, WIDTH, INT8, ROTATED)
    own = patcher(comfy, Apart(layer))
    expected = own.sample(X)  # comfy-kitchen's kernel has a scale for each token too.
    layer._full_precision_mm = True
    assert error(own.sample(X), expected) > 100 * SAME
    assert error(node(own, quantize_inputs="int8").sample(X), expected) < SAME
    assert not warned
    node(own, quantize_inputs="fp8").sample(X)
    assert "quantize_inputs changes nothing" in warned[0]


def hooked(model, block, patch):
    patch.setitem(block.up._forward_hooks, 0, lambda module, args, y: 2 * y)


def foreign_layer(model, block, patch):
    patch.setattr(block.up, "__class__", type("GGMLLinear", (type(block.up),), {}))


def in_options(**options):
    return lambda model, *_: model.options.update(options)


def as_object(path, value):
    return lambda model, *_: model.object_patches.update({f"diffusion_model.blocks.1{path}": value})


PATCHES = {
    "attn1_patch (test_node.doubled)": (in_options(patches={"attn1_patch": [doubled]}), 0),
    "optimized_attention_override (": (in_options(optimized_attention_override=lambda f, *a: 2 * f(*a)), 0),
    "unknown (test_node.doubled)": (in_options(unknown=doubled), 0),
    "unknown (pathlib.": (in_options(unknown=Path()), 0),
    "replacement of attn1": (in_options(patches_replace={"attn1": {("middle", 0, 1): doubled}}), 2),
    "replaced up.forward (test_node.doubled)": (as_object(".up.forward", doubled), 2),
    "replaced norm (torch.nn.modules.activation.Tanh)": (as_object(".norm", nn.Tanh()), 2),
    "replaced forward (": (as_object(".forward", lambda x, **_: 2 * x), 2),
    "replaced up.forward (": (lambda _, block, patch: patch.setitem(vars(block.up), "forward", doubled), 2),
    "a hook on up (test_node.hooked": (hooked, 2),
    "up is not one of ComfyUI's own layers (test_node.GGMLLinear)": (foreign_layer, 2),
    "dynamic VRAM": (lambda _, block, patch: patch.setitem(vars(block.norm), "_v", 1), 2),
}


@pytest.mark.parametrize("named", PATCHES)
def test_a_patch_inside_a_block_sends_it_to_pytorch(model, named, engine_calls, warned):
    apply, on_engines = PATCHES[named]
    fast, plain = node(model), model.clone()
    with pytest.MonkeyPatch.context() as patch:
        apply(plain, model.model.diffusion_model.blocks[1], patch)
        fast.options, fast.object_patches = plain.options, plain.object_patches
        assert error(fast.sample(X), plain.sample(X)) < SAME
    assert len(engine_calls) == on_engines
    (warning,) = warned
    assert named in warning
    assert ("blocks.0" in warning, "blocks.1" in warning) == (not on_engines, True)
    fast.options, fast.object_patches = {}, {}
    fast.sample(X)
    assert (len(engine_calls), len(warned)) == (on_engines + 4, 1)


class Layout:
    """It is from the same package as the blocks."""


@pytest.mark.slow
def test_data_in_the_options_counts_and_patches_around_blocks_cost_nothing(model, engine_calls, warned):
    plain = model.clone()
    plain.options = {
        "gain": 0.5,
        "minimax_h3_layout": Layout(),
        "stg_self_attn_blocks": frozenset([1]),
        "patches": {"post_input": [doubled], "single_block": [doubled]},
        "patches_replace": {"dit": {0: doubled}},
    }
    assert error(plain.sample(X), model.sample(X)) > 0.01
    assert error(node(plain).sample(X), plain.sample(X)) < SAME
    assert (len(engine_calls), warned) == (4, [])


@pytest.mark.slow
def test_a_function_among_the_arguments_is_traced_only_if_it_is_the_models_own(comfy, engine_calls, warned):
    class Attending(Apart):
        def forward(self, x, attention, transformer_options):
            return attention(self.layers[0](x)[:, None])

    class Passing(Denoiser):
        foreign = None

        def forward(self, x, options):
            def own(h):
                return comfy.ldm.modules.attention.optimized_attention(h, h, h, transformer_options=options)

            y = self.blocks[0](x, self.foreign or own, options)
            assert list(options) == ["uuids"]
            return y

    denoiser = Passing(Attending(comfy.ops.Linear(WIDTH, WIDTH)))
    model = comfy.model_patcher.ModelPatcher(denoiser)
    denoiser.foreign = copy.deepcopy
    assert torch.equal(node(model).sample(X), model.sample(X))
    assert "the argument attention (copy.deepcopy)" in warned.pop()
    denoiser.foreign = None
    assert error(node(model).sample(X), model.sample(X)) < SAME
    assert (len(engine_calls), warned) == (2, [])


def test_a_model_that_is_read_again_to_turn_off_dynamic_vram_keeps_its_traces(model, engine_calls):
    def read_again(disable_dynamic):
        return type(model)(Denoiser(*model.model.diffusion_model.blocks))

    dynamic, traces = model.clone(), torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER
    dynamic.clone = read_again
    node(dynamic).sample(X)
    before = traces.total()
    node(dynamic).sample(X)
    assert (traces.total(), len(engine_calls)) == (before, 8)


def test_a_model_on_several_gpus_is_left_to_pytorch(model, engine_calls, warned):
    step = node(model).wrapped("apply_model", model.model.diffusion_model)
    with torch.inference_mode():
        assert torch.equal(step(X.clone(), {"multigpu_thread_device": X.device}), model.sample(X)[0])
    assert not engine_calls
    assert "several GPUs" in warned[0]


def test_a_block_that_cannot_be_traced_is_tried_once_and_left_to_comfyui(comfy, engine_calls, warned):
    class Branching(Apart):
        def forward(self, x, transformer_options):
            return self.layers[0](x) if x.sum() > 0 else x + 1

    model = patcher(comfy, *(Branching(comfy.ops.Linear(WIDTH, WIDTH)) for _ in range(3)))
    traces = torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER
    before = traces.total()
    assert torch.equal(node(model).sample(X), model.sample(X))
    assert traces.total() == before + 1
    (warning,) = warned
    assert "blocks.0, blocks.1 and 1 more: left to PyTorch: Dynamo cannot trace it" in warning


def test_a_layer_that_was_not_bound_never_loses_its_lora(comfy, engine_calls, warned):
    class Indirect(Apart):
        def forward(self, x, transformer_options):
            return self.held[0](x)

    block = Indirect(comfy.ops.RMSNorm(WIDTH))
    block.held = list(block.layers)
    model, name = patcher(comfy, block), "blocks.0.layers.0"
    model.loras.append({name: torch.randn(WIDTH)})
    assert torch.equal(node(model).sample(X, [name]), model.sample(X, [name]))
    assert "other than through its own attributes" in warned[0]


def test_training_gets_its_gradients(comfy, engine_calls, warned):
    model = patcher(comfy, Apart(comfy.ops.Linear(WIDTH, WIDTH)))
    step = node(model).wrapped("apply_model", lambda x: model.model.diffusion_model(x.clone(), {}))
    assert step(X.clone().requires_grad_()).requires_grad
    assert "computing gradients" in warned[0]


@pytest.mark.slow
def test_what_a_block_assigns_reaches_the_real_block(comfy, engine_calls):
    class Remembering(Apart):
        def forward(self, x, transformer_options):
            self.last = self.layers[0].weight.linear_input_act(x, None, "gelu_tanh")
            x = comfy_kitchen.fp16_linear(x, self.layers[2].weight)
            return comfy_kitchen.rms_gated_residual(x, self.layers[1].weight, x, x)

    block = Remembering(
        comfy.ops.Linear(WIDTH, WIDTH, INT8), comfy.ops.RMSNorm(WIDTH), comfy.ops.Linear(WIDTH, WIDTH)
    )
    model = patcher(comfy, block)
    actual, last = node(model).sample(X), block.last
    assert error(actual, model.sample(X)) < SAME
    assert error(last, block.last) < SAME
    assert len(engine_calls) == 2


@pytest.mark.slow
def test_a_build_shows_and_can_be_cancelled_and_everything_can_be_freed(comfy, simulated_gpu, monkeypatch):
    """The plan is really built, and the node runs as it does on a GPU."""
    layer, shown = comfy.ops.Linear(WIDTH, WIDTH, FP8), []
    model, management = patcher(comfy, Apart(layer)), comfy.model_management

    def show(value, total):
        shown.append(value / total)
        # The first two are between the steps. From the third on, the builder's process is running.
        monkeypatch.setattr(management, "is_cancelled", len(shown) == 2)

    monkeypatch.setattr(comfy.utils, "show", show)
    monkeypatch.setattr("trtquant.compiler.child_builder._TICK_SECONDS", 0.001)
    fast = node(model)
    with pytest.raises(management.InterruptProcessingException) as caught:
        fast.sample(X)
    assert "_wait" in [entry.name for entry in caught.traceback]
    assert not simulated_gpu.networks
    monkeypatch.setattr("trtquant.compiler.child_builder._TICK_SECONDS", 0.2)
    management.is_cancelled = False
    for _ in range(2):
        assert error(fast.sample(X), model.sample(X)) < SAME
        steps = len(simulated_gpu.log)
        fast.sample(X)
        assert simulated_gpu.log[steps - 1 :] == [("start",)]
        fast.detach()
        assert simulated_gpu.log[-1] == ("close",)
    assert len(simulated_gpu.networks) == 1
    assert shown[2:] == sorted(shown[2:])
    assert (shown[-2] < 1, shown[-1]) == (True, 1)

    memory = weakref.ref(layer.weight._qdata.untyped_storage())
    simulated_gpu.networks.clear()
    del caught
    layer.store(layer.floats())
    gc.collect()
    assert memory() is None


def test_a_unets_transformer_blocks_run_and_not_its_stages(comfy, engine_calls, warned):
    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList([nn.Sequential(nn.Module())])
            self.stages[0][0].transformer_blocks = nn.ModuleList([Apart(comfy.ops.RMSNorm(WIDTH))])

        def forward(self, x, options):
            return self.stages[0][0].transformer_blocks[0](x, options)

    model = comfy.model_patcher.ModelPatcher(UNet())
    assert error(node(model).sample(X), model.sample(X)) < SAME
    assert (len(engine_calls), warned) == (2, [])


def test_it_refuses_what_it_cannot_run(comfy, model, monkeypatch):
    monkeypatch.setattr(Target, "present", lambda device=None: None)
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        node(model)
    comfyui_node.simulate(monkeypatch, "sm86")
    with pytest.raises(InputError, match="cannot be fp8, which sm86 lacks"):
        node(model, quantize_inputs="fp8")
    with pytest.raises(InputError, match="Linear has no repeated blocks"):
        node(comfy.model_patcher.ModelPatcher(nn.Linear(2, 2)))


def test_the_workflow_is_connected_and_samples_through_the_node():
    (path,) = comfyui_node.PACK.glob("example_workflows/*.json")
    workflow = json.loads(path.read_text())
    nodes, feeds = {item["id"]: item for item in workflow["nodes"]}, {}
    for link, source, output, sink, input, kind in workflow["links"]:
        start, end = nodes[source]["outputs"][output], nodes[sink]["inputs"][input]
        assert (link in start["links"], end["link"], start["type"], end["type"]) == (True, link, kind, kind)
        feeds[nodes[sink]["type"], end["name"]] = nodes[source]
    assert sum(len(item["inputs"]) for item in nodes.values()) == len(workflow["links"])
    ours = feeds["KSampler", "model"]
    choices = comfyui_node.NODES[ours["type"]].INPUT_TYPES()["required"]["quantize_inputs"][0]
    assert ours["widgets_values"] == choices[:1]
