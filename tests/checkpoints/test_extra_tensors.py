"""On every loading path, a tensor that no layer takes is applied, left out with a note, or refused."""

import json
import re
from pathlib import Path

import denoisers
import pytest
import torch
import transformers
from diffusion_files import WRITERS, tree
from models import eager, error, mlp, tiny_llama
from safetensors.torch import load_file
from saved import WEIGHTS, awq, comfyui, compressed, oracle, save, scheme
from small_checkpoints import KINDS, WIDTH, assert_refused, write
from torch import nn
from zoo import FP8

import trtquant
from trtquant.cli import sources
from trtquant.cli.job import Job

IDS = torch.arange(3, 15).view(2, 6)
ONE, LAYER = torch.ones(()), "model.layers.0"
BESIDE = {
    "model_type.Wan_lora_merged": torch.zeros(1),
    "v_pred": torch.zeros(0),
    "spiece_model": torch.arange(200, dtype=torch.uint8),
    "alphas_cumprod": torch.rand(1000),
    "schedule.table": torch.rand(4, 4).to(torch.float8_e4m3fn),
    "vae.decoder.conv_in.weight": torch.rand(4, 4),
}
HARMLESS_IN_LLAMA = BESIDE | {
    "model.rotary_emb.inv_freq": torch.rand(8),
    f"{LAYER}.self_attn.rotary_emb.cos_cached": torch.rand(8, 8),
    f"{LAYER}.self_attn.masked_bias": torch.tensor(-1e4),
    f"{LAYER}.mlp.up_proj.bias": torch.zeros(128),
    f"{LAYER}.input_layernorm.scale_weight": ONE,
    "lm_head.weight_scale": ONE,
    "lm_head.input_scale": torch.tensor(0.02),
}
HARMFUL_IN_LLAMA = {
    f"{LAYER}.self_attn.q_norm.weight": torch.ones(16),
    f"{LAYER}.self_attn.sinks": torch.rand(4),
    f"{LAYER}.mlp.up_proj.bias": torch.rand(128),
    f"{LAYER}.input_layernorm.bias": torch.rand(64),
    f"{LAYER}.mlp.act_fn.scales": torch.rand(128),
    "layers.0.mlp.gain": torch.rand(64),
    "model.layers.9.mlp.up_proj.weight": torch.rand(128, 64),
    "model.embed_scale": torch.tensor(8.0),
    "lm_head.weight_scale": torch.tensor(0.5),
    "lm_head.pre_quant_scale": torch.rand(64),
    "lm_head.lora_A.weight": torch.rand(4, 64),
    "value_head.weight": torch.rand(1, 64),
    "value_head.qweight": torch.ones(8, 1, dtype=torch.int32),
    "lycoris_lm_head.lokr_w1": torch.rand(4, 4),
    "last_norm.scale": torch.ones(64),
}


def add(directory, tensors):
    save(directory, load_file(directory / WEIGHTS) | tensors)


def notes(model):
    return "\n".join(trtquant.inspect(model, target="sm120").notes)


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    """The files of a float and an FP8 model, and what each computes."""
    found = {}
    for kind in ("float", "fp8"):
        model, directory = tiny_llama().float(), tmp_path_factory.mktemp(kind)
        model.save_pretrained(directory)
        if kind == "fp8":
            comfyui(FP8, full_precision=True)(model.model, None, directory)
            tensors = {f"model.{key}": x for key, x in load_file(directory / WEIGHTS).items()}
            save(directory, tensors | {"lm_head.weight": model.lm_head.weight})
        found[kind] = directory, eager(model, IDS).logits
    return found


@pytest.fixture(params=["directory", "into", "--weights", "float directory"])
def load_llama(request, llamas, tmp_path):
    """Loads with these tensors added, and compares with the model that has none of them."""
    source, expected = llamas["float" if request.param == "float directory" else "fp8"]
    (tmp_path / "config.json").write_text((source / "config.json").read_text())

    def load(tensors, **options):
        save(tmp_path, load_file(source / WEIGHTS) | tensors, format="pt")
        if request.param in ("directory", "into"):
            model = trtquant.load(
                tmp_path, tiny_llama().float() if request.param == "into" else None, **options
            )
        else:
            weights = str(tmp_path / WEIGHTS) if request.param == "--weights" else None
            model = sources.load(Job(str(tmp_path), weights=weights, **options)).model
        assert error(eager(model, IDS).logits, expected) < 1e-3
        return model

    return load


@pytest.mark.slow
def test_what_changes_nothing_is_left_out_with_a_note(load_llama, caplog):
    load_llama({})
    assert "left out" not in caplog.text
    for key, tensor in HARMLESS_IN_LLAMA.items():
        load_llama({key: tensor})
        # transformers' own loader passes over these in silence.
        assert (
            key.endswith("inv_freq") or f"{key}: in the checkpoint, but not part of the model" in caplog.text
        )


@pytest.mark.slow
def test_what_may_change_the_result_is_refused_by_name(load_llama, caplog):
    for key, tensor in HARMFUL_IN_LLAMA.items():
        with pytest.raises(trtquant.TrtQuantError, match=re.escape(key)):
            load_llama({key: tensor})
    head = {"value_head.weight": torch.rand(1, 64), "value_head.bias": torch.rand(1)}
    load_llama(head, ignore=["value_head", "mlp"])
    assert "value_head.bias, value_head.weight: in the checkpoint" in caplog.text
    with pytest.raises(trtquant.TrtQuantError, match=r"value_head\.bias.*--ignore"):
        load_llama(head, ignore=["value_head.weight"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_dense_layers_scales_beside_each_format(kind, tmp_path):
    module, x = mlp(WIDTH).append(nn.Linear(WIDTH, 4, bias=False).half()), torch.randn(2, WIDTH).half()
    dense = {"3.weight": module[3].weight.data.clone()}

    def path(tensors):
        file = write(tmp_path, kind, dense | tensors)
        if kind.startswith("compressed"):  # Its groups name every linear layer that it does not ignore.
            config = tmp_path / "config.json"
            config.write_text(config.read_text().replace('"ignore": [', '"ignore": ["3"], "_": ['))
        return file

    def loaded(tensors):
        return trtquant.load(path(tensors), mlp(WIDTH).append(nn.Linear(WIDTH, 4, bias=False).half()))

    expected = eager(loaded({}), x)
    for key in ("3.weight_scale", "3.scale_weight", "3.weight_scale_inv", "3.weight_scale_2"):
        model = loaded({key: ONE, "3.input_scale": ONE / 9, "3.scale_input": ONE / 9})
        assert eager(model, x).equal(expected)
        assert re.search(rf"{key}: .*a scale of 1", notes(model))
        assert re.search(r"3\.input_scale, 3\.scale_input: .*does not use", notes(model))
        assert_refused(path({key: ONE / 2}), key, module=module)


@pytest.mark.parametrize("name", ["flux", "wan", "unet"])
@pytest.mark.slow
def test_one_file_in_the_original_names(name, tmp_path):
    state = denoisers.ORIGINAL[name](denoisers.MODELS[name]().state_dict())
    WRITERS["fp8"](tree(state), None, tmp_path)
    tensors = {key: x.clone() for key, x in load_file(tmp_path / WEIGHTS).items()}
    expected = trtquant.load(tmp_path / WEIGHTS).state_dict()
    dense = next(key for key, x in state.items() if "norm" in key and x.ndim == 1).rpartition(".")[0]

    save(tmp_path, tensors | BESIDE | {f"{dense}.scale_weight": ONE, f"{dense}.scale_input": ONE / 9})
    loaded = trtquant.load(tmp_path / WEIGHTS)
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
    assert all(key in notes(loaded) for key in ("alphas_cumprod", "vae.decoder", f"{dense}.scale_weight"))
    for key in (
        f"{dense}.gain",
        ".".join([*dense.split(".")[:2], "gain"]),
        "adapter.0.weight",
        "text_encoder_proj.weight",
    ):
        save(tmp_path, tensors | {key: torch.rand(4)})
        with pytest.raises(trtquant.TrtQuantError, match=re.escape(key)):
            trtquant.load(tmp_path / WEIGHTS)


def test_a_modules_own_tables(tmp_path):
    def make():
        module = mlp(WIDTH)
        module[1].register_buffer("angles", torch.arange(4.0), persistent=False)
        module[1].steps = torch.arange(3.0)
        return module

    stale = {"1.angles": torch.rand(4), "1.steps": torch.arange(3.0).half()}
    loaded = trtquant.load(write(tmp_path, "nf4", stale), make())
    assert loaded[1].angles.equal(torch.arange(4.0))
    assert re.search(r"1\.angles, 1\.steps: .*buffer", notes(loaded))
    assert trtquant.load(tmp_path, make().to("meta"))[1].angles.equal(stale["1.angles"])
    assert_refused(write(tmp_path, "nf4", {"1.steps": torch.ones(3)}), r"1\.steps", module=make())


def test_a_causal_mask_and_berts_pretraining_heads(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForPreTraining(transformers.BertConfig(vocab_size=32, **sizes)).save_pretrained(tmp_path)
    config, mask = tmp_path / "config.json", "bert.encoder.layer.0.attention.bias"
    config.write_text(config.read_text().replace("BertForPreTraining", "BertForMaskedLM"))
    add(tmp_path, {mask: torch.ones(1, 1, 8, 8).tril().bool()})
    expected = eager(transformers.BertForMaskedLM.from_pretrained(tmp_path), IDS).logits
    for model in (trtquant.load(tmp_path), sources.load(Job(str(tmp_path))).model):
        assert eager(model, IDS).logits.equal(expected)
    add(tmp_path, {mask: torch.rand(1, 1, 8, 8)})
    with pytest.raises(trtquant.TrtQuantError, match=mask):
        trtquant.load(tmp_path)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_dense_layer_whose_input_compressed_tensors_quantizes_is_refused(dynamic, tmp_path):
    compressed(scheme({"num_bits": 8}))(mlp(WIDTH), torch.randn(4, WIDTH).half(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    inputs = {"num_bits": 8, "strategy": "tensor", "dynamic": dynamic}
    config["config_groups"]["inputs"] = {"targets": ["3"], "input_activations": inputs}
    tensors = {"3.weight": torch.rand(4, WIDTH)} | ({} if dynamic else {"3.input_scale": ONE / 9})
    save(tmp_path, load_file(tmp_path / WEIGHTS) | tensors, config)
    module = mlp(WIDTH).append(nn.Linear(WIDTH, 4, bias=False))
    assert_refused(tmp_path / WEIGHTS, "3: .*activations and not its weight", module=module)


def test_the_notes_reach_a_built_engine_and_the_command_line(workplace, run):
    extras = {"model_type.A": ONE, "2.input_scale": ONE / 9}
    path, x = write(Path(), "comfy int8", extras), torch.randn(4, WIDTH).half()
    trtquant.build(trtquant.load(path, mlp(WIDTH)), (x,), target="sm120").save("engine")
    assert all(f"{key}: in the checkpoint" in run("inspect engine")[1] for key in extras)

    write(Path(), "nf4", {"3.weight": torch.rand(4, 4), "3.weight_scale": ONE, "2.gain": ONE})
    assert "has the key 2.gain" in run(f"inspect {WEIGHTS} --target sm120")[2]
    listed = run(f"inspect {WEIGHTS} --target sm120 --ignore gain")[1]
    assert re.search(r"2\.gain: .*ignored as asked", listed)
    assert re.search(r"3\.weight_scale: .*a scale of 1", listed)
    assert "--ignore is only for" in run("inspect sources.py:dense --target sm120 --ignore gain")[2]


def test_keys_outside_the_prefix_get_a_note(tmp_path):
    tensors = load_file(write(tmp_path, "nf4"))
    save(tmp_path, {f"net.{key}": x for key, x in tensors.items()} | {"head.weight": torch.rand(2, 2)})
    assert re.search(r"head\.weight: .*outside the prefix net\)", notes(trtquant.load(tmp_path, mlp(WIDTH))))


# The activation function that AutoAWQ scales in each architecture.
SCALED = {
    "gpt_neox": "gpt_neox.layers.0.mlp.act",
    "bloom": "transformer.h.0.mlp.gelu_impl",
    "mpt": "transformer.blocks.0.ffn.act",
    "starcoder2": "model.layers.0.mlp.act",
}


def with_scaled_activation(kind, directory):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 256, "vocab_size": 32, "initializer_range": 0.1, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, **sizes, bos_token_id=1, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
    model.save_pretrained(directory)
    scales = torch.rand(256).half() * 1.5 + 0.5
    scaled = oracle("awq", "modules/act.py").ScaledActivation(model.get_submodule(SCALED[kind]), scales)
    model.set_submodule(SCALED[kind], scaled)
    return eager(awq(32)(model, IDS, directory).float(), IDS).logits


@pytest.mark.parametrize("kind", SCALED)
def test_autoawqs_activation_scales_are_applied(kind, tmp_path):
    expected = with_scaled_activation(kind, tmp_path)
    loaded = trtquant.load(tmp_path, dtype=torch.float32)
    assert error(eager(loaded, IDS).logits, expected) < 1e-3
    assert "left out" not in notes(loaded)


@pytest.mark.slow
def test_autoawqs_activation_scales_reach_the_network(tmp_path):
    expected, key = with_scaled_activation("gpt_neox", tmp_path), f"{SCALED['gpt_neox']}.scales"
    lowered = trtquant.lower(trtquant.load(tmp_path), (IDS,), target="sm120")
    assert error(lowered.simulate(IDS).logits.float(), expected) < 0.003
    assert all(row.fused for row in lowered.build().report.layers if row.name.startswith("gpt_neox"))
    for scales, message in ((torch.ones(100), "no layer beside it"), (torch.zeros(256), "a zero")):
        add(tmp_path, {key: scales})
        with pytest.raises(trtquant.TrtQuantError, match=rf"mlp\.act: scales .*{message}"):
            trtquant.load(tmp_path)
