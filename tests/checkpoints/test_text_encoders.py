"""Text encoders as ComfyUI has them. The reference is transformers' model with the published constants."""

import copy
import json

import pytest
import torch
import transformers
import zoo
from diffusion_files import tree, values
from safetensors.torch import load_file, save_file
from saved import WEIGHTS, comfyui

import trtquant

WRITERS = {
    "fp8": comfyui(zoo.FP8, "scaled_fp8"),
    "nvfp4": comfyui(zoo.NVFP4, input_scale=0.002),
    "int8": comfyui(zoo.INT8, per_channel=True),
}
SMALL = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "initializer_range": 0.1}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TOWER = {"hidden_size": 64, "intermediate_size": 16, "num_heads": 16, "patch_size": 2, "out_hidden_size": 32}
T5 = {"vocab_size": 32, "d_model": 32, "d_kv": 16, "num_heads": 4, "d_ff": 64, "num_layers": 2}
T5 |= {"feed_forward_proj": "gated-gelu"}
GEMMA = SMALL | {"hidden_size": 3840, "num_hidden_layers": 6, "head_dim": 16, "sliding_window": 1024}
GEMMA |= {"initializer_range": 0.02}
BLOB = {"spiece_model": torch.zeros(9, dtype=torch.uint8)}


def rope(theta, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


def qwen3():
    return transformers.Qwen3Model(transformers.Qwen3Config(**SMALL | rope(1e6)))


def qwen25_vl():
    text = SMALL | rope(1e6, mrope_section=[16, 24, 24]) | {"hidden_size": 256, "rms_norm_eps": 1e-6}
    tower = TOWER | {"out_hidden_size": 256, "tokens_per_second": 2}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def qwen3_vl(depth=2):
    text = SMALL | rope(5e6, mrope_section=[24, 20, 20]) | {"num_hidden_layers": depth}
    tower = TOWER | {"depth": 24, "deepstack_visual_indexes": [5, 11, 17], "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower)
    return transformers.Qwen3VLForConditionalGeneration(config)


def mistral(width=32768):
    sizes = {"intermediate_size": width, "num_hidden_layers": 3, "rms_norm_eps": 1e-5, "hidden_size": 16}
    return transformers.MistralModel(transformers.MistralConfig(**SMALL | rope(1e9) | sizes))


def gemma3():
    scaling = {"rope_type": "linear", "factor": 8.0}
    return transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**GEMMA, rope_scaling=scaling))


def gemma4():
    more = {"attention_k_eq_v": True, "global_head_dim": 32, "num_global_key_value_heads": 1}
    config = transformers.Gemma4UnifiedTextConfig(**GEMMA | more | {"num_key_value_heads": 2})
    return transformers.Gemma4UnifiedTextModel(config)


def clip():
    sizes = {"vocab_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "bos_token_id": 0}
    config = transformers.CLIPTextConfig(hidden_size=768, num_attention_heads=12, eos_token_id=2, **sizes)
    return transformers.CLIPTextModel(config)


def flat(key):
    return key.replace("model.language_model.", "model.").replace("model.visual.", "visual.")


def cut(key):
    """As the files for MiniMax H3 and FLUX.2, which end after the last layer that is read."""
    key = flat(key if key.startswith(("model.", "lm_head")) else f"model.{key}")
    return None if key.startswith(("model.layers.2.", "model.norm.", "lm_head")) else key


def write(model, spell, format, directory, extras=BLOB):
    """Quantizes the layers in the file, and gives the model the values that comfy-kitchen decodes."""
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) / 20 * (parameter.ndim == 1))
    own = model.state_dict()
    keys = {spell(key): key for key in own if spell(key) and "encoder.embed_tokens" not in key}
    inside = {key for key in keys if ("layers." in key or "block." in key) and "relative" not in key}
    source = WRITERS[format](tree({key: own[keys[key]] for key in inside}), None, directory)
    model.load_state_dict({keys[key]: x for key, x in values(source).items()}, strict=False)
    rest = {key: own[keys[key]].clone() for key in keys.keys() - inside}
    save_file(load_file(directory / WEIGHTS) | rest | extras, path := directory / "encoder.safetensors")
    return path


@torch.no_grad()
def states(model, **more):
    ids = torch.arange(24).view(2, 12) * 7 % 32
    mask = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    result = model.eval()(**{"input_ids": ids, "attention_mask": mask} | more, output_hidden_states=True)
    return [*result.hidden_states, *([result.pooler_output] if "pooler_output" in result else [])]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def empty_like(model):
    with torch.device("meta"):
        return type(model)(copy.deepcopy(model.config))


VISION = {"vision_model.embeddings.patch_embedding.weight": torch.ones(2, 2)}
CASES = {
    "qwen3": (qwen3, "model.{}".format, "int8", {"lm_head.weight": torch.ones(32, 32)}),
    "qwen25_vl": (qwen25_vl, flat, "fp8", {}),
    "qwen3_vl": (qwen3_vl, str, "nvfp4", {}),
    "gemma3": (gemma3, "model.{}".format, "nvfp4", BLOB | VISION),
    "gemma4": (gemma4, "model.{}".format, "int8", {"text_embedding_projection.weight": torch.ones(2, 2)}),
    "umt5": (lambda: transformers.UMT5EncoderModel(transformers.UMT5Config(**T5)), str, "fp8", BLOB),
    "t5": (lambda: transformers.T5EncoderModel(transformers.T5Config(**T5)), str, "fp8", {}),
    "clip": (clip, "text_model.{}".format, "int8", {"text_projection.weight": torch.ones(2, 2)}),
}


@pytest.mark.parametrize(
    "name",
    [name if name in ("qwen3", "umt5") else pytest.param(name, marks=pytest.mark.slow) for name in CASES],
)
def test_a_file_gives_the_hidden_states_of_its_weights(name, tmp_path):
    """The inputs stay in full precision whatever the file says, as they do in ComfyUI."""
    make, spell, format, extras = CASES[name]
    path = write(model := make(), spell, format, tmp_path, extras)
    loaded, expected = trtquant.load(path), states(model)
    assert type(loaded) is type(model)
    assert_same(states(loaded), expected)
    assert_same(states(trtquant.load(path, into=empty_like(model))), expected)
    assert {row.format for row in trtquant.inspect(loaded, target="sm120").layers} == {format}
    if name.endswith("_vl"):
        for one in (loaded, model):
            one.config.image_token_id = 5
        ids = torch.tensor([[1, *[5] * 4, 3, 4]])
        image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        image |= {"input_ids": ids, "attention_mask": ids * 0 + 1, "mm_token_type_ids": (ids == 5).int()}
        assert_same(states(loaded, **image), states(model, **image))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "qwen3_vl"])
def test_a_cut_file_ends_with_the_state_that_the_whole_model_has_there(name, tmp_path):
    model = mistral() if name == "mistral" else qwen3_vl(depth=3)
    path, given = write(model, cut, "fp8", tmp_path), None if name == "mistral" else model.config.to_dict()
    for loaded in (trtquant.load(path, model_config=given), trtquant.load(path, into=empty_like(model))):
        assert_same(states(loaded), states(model)[:3])
        assert loaded.config.get_text_config().num_hidden_layers > 2  # MiniMax H3's pipeline insists on it.
        assert any("the first 2 of" in note for note in trtquant.inspect(loaded, target="sm120").notes)
    if name == "qwen3_vl":
        with pytest.raises(trtquant.TrtQuantError, match="no lm_head"):
            loaded.generate(torch.ones(1, 2, dtype=torch.long))


def test_a_failed_load_gives_back_what_was_cut(tmp_path):
    path, into = write(mistral(32), cut, "int8", tmp_path), mistral(64)
    before = list(into.modules())
    with pytest.raises(trtquant.TrtQuantError, match="shape"):
        trtquant.load(path, into=into)
    assert list(into.modules()) == before


def test_keys_that_several_models_have_need_a_configuration(tmp_path):
    model = transformers.MistralModel(transformers.MistralConfig(**SMALL | rope(5e5)))
    path = write(model, "text_encoders.llama.model.{}".format, "int8", tmp_path)
    prefix = "text_encoders.llama"
    with pytest.raises(trtquant.TrtQuantError, match=r"feed-forward width is 32, not 32768.*model_config"):
        trtquant.load(path, prefix=prefix)
    with pytest.raises(trtquant.TrtQuantError, match="no model_type"):
        trtquant.load(path, prefix=prefix, model_config={"hidden_size": 32})
    with pytest.raises(trtquant.TrtQuantError, match="is of a qwen3 model"):
        trtquant.load(path, prefix=prefix, model_config=qwen3().config.to_dict())
    (folder := tmp_path / "text_encoder").mkdir()
    (folder / "config.json").write_text(json.dumps(model.config.to_dict()))
    assert_same(states(trtquant.load(path, prefix=prefix, model_config=folder)), states(model))


def test_qwen3_vl_without_its_tower_is_not_taken_for_qwen3(tmp_path):
    path = write(qwen3(), "model.language_model.{}".format, "int8", tmp_path)
    with pytest.raises(trtquant.TrtQuantError, match="does not show its rope_parameters"):
        trtquant.load(path)


@pytest.mark.slow
def test_the_class_with_a_vision_tower_takes_gemmas_file(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SMALL, vision_config=tower | {"image_size": 32}, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)

    def spell(key):
        key = flat(key).replace("model.vision_tower.", "vision_model.").replace("model.multi", "multi")
        return None if key.startswith("lm_head") else key

    path = write(model, spell, "int8", tmp_path)
    assert_same(states(trtquant.load(path, into=empty_like(model))), states(model))
    assert_same(states(trtquant.load(path, model_config=config.to_dict())), states(model))
