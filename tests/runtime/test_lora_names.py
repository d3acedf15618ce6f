"""Adapters in the names that each model's authors use. diffusers' own conversions say what they mean.

The models are not run. Each layer outside a block applies its adapter in PyTorch, so it is called by itself.
"""

import functools
import math

import denoisers
import diffusers
import pytest
import torch
from adapters import LIMIT
from diffusers.loaders import lora_conversion_utils
from models import eager, error, quantize
from original_names import CASES, pruned_h3
from safetensors.torch import save_file
from torch import nn

import trtquant
from trtquant.core.options import Options
from trtquant.families.example_inputs import infer

CONVERSIONS = {
    "h3": "minimax_h3",
    "ltx2.3": "ltx2",
    "qwen": "qwen",
    "krea2": "krea2",
    "flux2": "flux2",
}


@functools.cache
def made(name, **changes):
    model = CASES[name].make(**changes) if name in CASES else denoisers.MODELS[name]()
    return model, in_blocks(model)


def in_blocks(model):
    return trtquant.compile_blocks(model, target="sm120", simulate=True)


def linears(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}


@torch.no_grad()
def changes_in(fast, model):
    """What each linear layer's weight has become, less what it was."""
    found = {}
    for name, layer in linears(model).items():
        x = torch.cat([torch.eye(layer.in_features), torch.zeros(1, layer.in_features)])
        y = fast.get_submodule(name)(x)
        found[f"{name}.weight"] = (y[:-1] - y[-1]).T - layer.weight
    return found


def assert_as_in_diffusers(model, fast, state, converted):
    trtquant.set_lora(fast, state)
    expected = {f"{name}.weight": torch.zeros_like(x.weight) for name, x in linears(model).items()}
    for key in (key for key in converted if ".lora_A." in key):
        name = key.removeprefix("transformer.").partition(".lora_A.")[0]
        expected[f"{name}.weight"] += converted[key.replace("lora_A", "lora_B")] @ converted[key]
    torch.testing.assert_close(changes_in(fast, model), expected, rtol=0, atol=1e-4)


def pairs(weights, key):
    state = {}
    for name, x in weights.items():
        if x.ndim == 2 and name.endswith(".weight"):
            for role, shape in (("A", (2, x.shape[1])), ("B", (len(x), 2))):
                state[key.format(name.removesuffix(".weight"), role)] = torch.randn(shape)
    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["h3", "ltx2.3", "qwen", "qwen2.1", "z_image", "krea2", "flux2", "flux3", "flux3_fused", "vace"]
)
def test_every_parameter_and_a_lokr_for_every_layer_in_the_names_of_the_models_file(name):
    (model, fast), case = made(name), CASES[name]
    tuned = {key: torch.zeros_like(x) for key, x in model.named_parameters()}
    layers = case.original({key: tuned[key] for key in (f"{name}.weight" for name in linears(model))})
    state, changes = {}, case.original(tuned)
    for key, x in changes.items():
        owner, _, last = key.rpartition(".")
        if key in layers:
            small = torch.randn([math.gcd(4, size) for size in x.shape])
            large = torch.randn(len(x) // len(small), x.shape[1] // small.shape[1])
            flat = f"lora_unet_{owner.replace('.', '_')}"
            state |= {f"{flat}.lokr_w1": small, f"{flat}.lokr_w2": large}
            x.copy_(torch.kron(small, large))
        else:
            ends = {"weight": f"{owner}.diff", "scale": f"{owner}.diff", "bias": f"{owner}.diff_b"}
            state[f"diffusion_model.{ends.get(last, f'{key}.diff')}"] = x.normal_()
    trtquant.set_lora(fast, state)
    found = {key: fast.get_parameter(key) - x for key, x in model.named_parameters()} | changes_in(
        fast, model
    )
    torch.testing.assert_close(case.original(found), changes, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVERSIONS)
def test_pairs_mean_what_diffusers_converts_them_to(name):
    model, fast = made(name)
    weights = CASES[name].original({f"{n}.weight": x.weight for n, x in linears(model).items()})
    # diffusers swaps this layer's halves in a checkpoint, but not in an adapter.
    weights.pop("final_layer.adaLN_modulation.1.weight", None)
    state = pairs(weights, "diffusion_model.{}.lora_{}.weight")
    convert = getattr(lora_conversion_utils, f"_convert_non_diffusers_{CONVERSIONS[name]}_lora_to_diffusers")
    assert_as_in_diffusers(model, fast, state, convert(dict(state)))


@pytest.mark.slow
def test_diffsynths_h3_has_its_rows_head_by_head():
    model, fast = made("h3", num_attention_heads=2)
    state = pairs({"blocks.0.attn.qkv_proj.weight": torch.empty(768, 64)}, "{}.lora_{}.default.weight")
    converted = lora_conversion_utils._convert_non_diffusers_minimax_h3_lora_to_diffusers(dict(state))
    assert_as_in_diffusers(model, fast, state, converted)


@pytest.mark.slow
def test_a_pruned_h3_takes_the_full_models_adapter_without_its_modulations(tmp_path):
    full = CASES["h3"].make()
    save_file(pruned_h3(full), tmp_path / "h3.safetensors")
    model = trtquant.load(tmp_path / "h3.safetensors")
    state = pairs(CASES["h3"].original(full.state_dict()), "{}.lora_{}.weight")
    kept = {key: x for key, x in state.items() if "adaln" not in key and "time_embedder" not in key}
    converted = lora_conversion_utils._convert_non_diffusers_minimax_h3_lora_to_diffusers(kept)
    with pytest.warns(
        UserWarning, match=r"time_embedder\.proj_in.* blocks\.0\.adaln_proj\.linear.* left out"
    ):
        assert_as_in_diffusers(model, in_blocks(model), state, converted)


@pytest.mark.slow
def test_a_fused_layer_beside_its_own_parts_counts_once():
    model, fast = made("z_image")
    shapes = {f"to.{part}": 128 for part in "qkv"} | {"qkv": 384}
    weights = {f"layers.0.attention.{name}.weight": torch.empty(rows, 128) for name, rows in shapes.items()}
    state = pairs(weights, "diffusion_model.{}.lora.{}.weight")
    state = {key.replace(".A.", ".down.").replace(".B.", ".up."): x for key, x in state.items()}
    with pytest.warns(UserWarning, match=r"attention\.qkv: left out"):
        assert_as_in_diffusers(model, fast, state, diffusers.ZImagePipeline.lora_state_dict(dict(state)))


@pytest.mark.slow
def test_lycoris_changes_every_norm_and_bias_of_a_unet():
    model = denoisers.MODELS["sdxl"]()
    fast = trtquant.compile_blocks(model, blocks="BasicTransformerBlock", target="sm120", simulate=True)
    changes = {key: torch.randn_like(x) * (x.ndim == 1) for key, x in model.state_dict().items()}
    state = {}
    for key, x in denoisers.ORIGINAL["sdxl"](changes).items():
        layer, _, last = key.removeprefix("model.diffusion_model.").rpartition(".")
        state[f"lora_unet_{layer.replace('.', '_')}.{last[0]}_norm"] = x
    trtquant.set_lora(fast, state)
    torch.testing.assert_close(
        fast.state_dict(), {key: x + changes[key] for key, x in model.state_dict().items()}
    )


@pytest.mark.slow
def test_xlabs():
    model, fast = made("flux")
    shapes = {
        f"double_blocks.0.processor.{n}_lora{i}": (rows, 128)
        for n, rows in (("qkv", 384), ("proj", 128))
        for i in "12"
    }
    shapes |= {
        "single_blocks.0.processor.qkv_lora": (384, 128),
        "single_blocks.0.processor.proj_lora": (128, 640),
    }
    state = {f"{name}.down.weight": torch.randn(2, shape[1]) for name, shape in shapes.items()}
    state |= {f"{name}.up.weight": torch.randn(shape[0], 2) for name, shape in shapes.items()}
    assert_as_in_diffusers(model, fast, state, diffusers.FluxPipeline.lora_state_dict(dict(state)))


@pytest.mark.slow
def test_an_engine_keeps_the_lokr_of_a_fused_layer_factored():
    quantized = quantize(denoisers.flux(), "nf4")
    sizes = {key: x[1] for key, x in denoisers.sizes("flux").items()}
    layers = ["single_transformer_blocks.0.attn.to_?", "single_transformer_blocks.0.proj_mlp"]
    lowered = trtquant.lower(
        quantized, lora_rank=1, lora_lokr=[2, 4], lora_layers=layers, target="sm120", **sizes
    )
    small, large = torch.randn(4, 4) / 4, torch.randn(224, 32) / 4
    lowered.set_lora({"single_blocks.0.linear1.lokr_w1": small, "single_blocks.0.linear1.lokr_w2": large})
    assert sum(x.numel() for x in lowered._adapters.values() if x.any()) < 896 * 128 / 3
    inputs = infer(quantized, Options(**sizes)).values()
    base, block = eager(quantized, **inputs)[0], quantized.single_transformer_blocks[0]
    parts = block.attn.to_q, block.attn.to_k, block.attn.to_v, block.proj_mlp
    for layer, rows in zip(parts, torch.kron(small, large).split([128, 128, 128, 512]), strict=True):
        layer.register_forward_hook(lambda _, args, y, rows=rows: y + args[0] @ rows.T)
    assert error(lowered.simulate(**inputs)[0] - base, eager(quantized, **inputs)[0] - base) < LIMIT
