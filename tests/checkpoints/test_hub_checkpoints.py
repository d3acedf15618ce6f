"""Hugging Face directories, as each library saves them."""

import copy
import json

import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from hub_directories import IDS, NF4, by_transformers, export, llama
from models import eager, error
from safetensors.torch import load_file, save_file
from saved import WEIGHTS, awq, compressed, gptq, transformers_fp8
from zoo import EIGHT_BIT, FOUR_BIT, WEIGHT_ONLY

import trtquant


def assert_matches(directory, expected, limit, layers=7):
    model = trtquant.load(directory)
    lowered = trtquant.lower(model, (IDS,), target="sm120")
    assert sum(bool(row.weights) for row in lowered.report.layers) == layers
    assert all(row.exact for row in lowered.report.layers)
    assert error(lowered.simulate(IDS).logits, expected) < limit
    assert error(eager(model, IDS).logits, expected) < limit
    return model, lowered


def mixed(settings):
    fp8 = {"num_bits": (4, 3), "axis": None}
    settings["quant_cfg"] += [
        {"quantizer_name": f"*self_attn*{role}_quantizer", "cfg": fp8} for role in ("weight", "input")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "change", "formats", "limit"),
    [
        ("NVFP4_DEFAULT_CFG", None, {("nvfp4", "nvfp4")}, FOUR_BIT),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("FP8_DEFAULT_CFG", None, {("fp8", "fp8")}, EIGHT_BIT),
                ("FP8_PER_CHANNEL_PER_TOKEN_CFG", None, {("fp8", "fp8")}, EIGHT_BIT),
                ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", None, {("fp8", None)}, WEIGHT_ONLY),
                ("INT8_SMOOTHQUANT_CFG", None, {("int8", "int8")}, EIGHT_BIT),
                ("INT8_WEIGHT_ONLY_CFG", None, {("int8", None)}, WEIGHT_ONLY),
                ("INT4_AWQ_CFG", None, {("int4", None)}, WEIGHT_ONLY),
                ("W4A8_AWQ_BETA_CFG", None, {("int4", "fp8")}, EIGHT_BIT),
                ("W4A16_NVFP4_CFG", None, {("nvfp4", None)}, WEIGHT_ONLY),
                ("W4A8_MXFP4_FP8_CFG", None, {("mxfp4", "fp8")}, EIGHT_BIT),
                ("MXFP8_DEFAULT_CFG", None, {("mxfp8", "mxfp8")}, EIGHT_BIT),
                ("MXFP4_DEFAULT_CFG", None, {("mxfp4", "mxfp4")}, FOUR_BIT),
                ("NVFP4_DEFAULT_CFG", mixed, {("nvfp4", "nvfp4"), ("fp8", "fp8")}, FOUR_BIT),
            ]
        ),
    ],
)
def test_modelopt_exports(config, change, formats, limit, tmp_path):
    _, lowered = assert_matches(tmp_path, export(tmp_path, config, change), limit)
    assert {(row.format, row.input_format) for row in lowered.report.layers} == formats


def with_cache(kind):
    return lambda settings: settings["quant_cfg"].extend(copy.deepcopy(getattr(mtq, kind)["quant_cfg"]))


@pytest.mark.slow
def test_the_caches_scales_round_keys_and_values(tmp_path):
    expected = export(tmp_path, "INT8_WEIGHT_ONLY_CFG", with_cache("FP8_KV_CFG"))
    _, lowered = assert_matches(tmp_path, expected, 0.004)
    names = [row.name for row in lowered.build().report.layers if row.lowering == "activation"]
    assert names == ["model.layers.0.self_attn.key", "model.layers.0.self_attn.value"]

    tensors = load_file(tmp_path / WEIGHTS)
    save_file(
        {k: t.clone() for k, t in tensors.items() if not k.endswith(("k_scale", "v_scale"))},
        tmp_path / WEIGHTS,
    )
    assert error(eager(trtquant.load(tmp_path), IDS).logits, expected) > 0.008


def test_a_cache_in_another_format_is_reported(tmp_path):
    export(tmp_path, "FP8_DEFAULT_CFG", with_cache("FP8_AFFINE_KV_CFG"))
    assert "k_scale and v_scale are not applied" in str(
        trtquant.inspect(trtquant.load(tmp_path), target="sm120")
    )


def test_an_older_export_has_only_hf_quant_config(tmp_path):
    expected, path = export(tmp_path, "FP8_DEFAULT_CFG"), tmp_path / "config.json"
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "quantization_config"})
    )
    assert error(eager(trtquant.load(tmp_path), IDS).logits, expected) < EIGHT_BIT


@pytest.mark.slow
@pytest.mark.parametrize(("options", "limit"), [(NF4, WEIGHT_ONLY), ({"load_in_8bit": True}, EIGHT_BIT)])
def test_sharded_bitsandbytes(options, limit, tmp_path):
    source = by_transformers(tmp_path, llama(), **options)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model, _ = assert_matches(tmp_path, eager(source, IDS).logits, limit)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    greedy = {"max_new_tokens": 2, "do_sample": False}
    assert options != NF4 or torch.equal(model.generate(IDS, **greedy), source.generate(IDS, **greedy))


@pytest.mark.slow
def test_gpt2_keeps_its_linear_layers_transposed(tmp_path):
    config = transformers.GPT2Config(vocab_size=300, n_embd=64, n_layer=1, n_head=4, n_positions=32)
    source = by_transformers(tmp_path, transformers.GPT2LMHeadModel(config), **NF4)
    assert_matches(tmp_path, eager(source, IDS).logits, WEIGHT_ONLY, layers=4)


def test_a_model_whose_parts_transformers_renames(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes))
    source, x = by_transformers(tmp_path, vit, **NF4), torch.randn(2, 3, 32, 32)
    assert error(eager(trtquant.load(tmp_path), x).logits, eager(source, x).logits) < WEIGHT_ONLY


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "limit"),
    [
        (gptq(act_order=True), WEIGHT_ONLY),
        (awq(), WEIGHT_ONLY),
        (compressed("W4A16"), WEIGHT_ONLY),
        (transformers_fp8(), EIGHT_BIT),
    ],
    ids=["gptq", "awq", "compressed-tensors", "fp8"],
)
def test_the_hubs_other_methods(write, limit, tmp_path):
    model = llama()
    model.config.save_pretrained(tmp_path)
    source = write(model, IDS, tmp_path)
    loaded, _ = assert_matches(tmp_path, eager(source, IDS).logits, limit)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight  # The file has two copies.


def test_an_older_gptq_directory(tmp_path):
    model = llama()
    model.config.save_pretrained(tmp_path)
    plain = (tmp_path / "config.json").read_text()
    expected = eager(gptq()(model, IDS, tmp_path), IDS).logits
    (tmp_path / "config.json").write_text(plain)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": false}')
    zeros = {
        "model.layers.0.mlp.up_proj.bias": torch.zeros(384),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32),
    }
    save_file(load_file(tmp_path / WEIGHTS) | zeros, tmp_path / "gptq_model-4bit-128g.safetensors")
    (tmp_path / WEIGHTS).unlink()
    loaded = trtquant.load(tmp_path)
    assert error(eager(loaded, IDS).logits, expected) < WEIGHT_ONLY
    assert "inv_freq: in the checkpoint, but not part of the model" in str(
        trtquant.inspect(loaded, target="sm89")
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    expected = eager(by_transformers(tmp_path, llama(), **NF4), IDS).logits
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert error(eager(trtquant.load(tmp_path), IDS).logits, expected) < WEIGHT_ONLY


@pytest.mark.slow
def test_an_id_on_the_hub():
    name = "distilbert/distilgpt2"
    expected = eager(transformers.AutoModelForCausalLM.from_pretrained(name), IDS).logits
    assert torch.equal(eager(trtquant.load(name), IDS).logits, expected)


def test_into_a_model_on_the_meta_device_whose_buffers_have_no_values(tmp_path):
    source = by_transformers(tmp_path, llama(), **NF4)
    with torch.device("meta"):
        empty = llama()
    assert error(eager(trtquant.load(tmp_path, empty), IDS).logits, eager(source, IDS).logits) < WEIGHT_ONLY
