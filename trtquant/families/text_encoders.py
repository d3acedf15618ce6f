"""The text encoders that come as single files: the keys that identify each, and its configuration.

No tensor shows a constant such as the base of the rotary embedding, so those are the published models'.
Where other models have the same keys and other constants, only the published widths are recognized.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trtquant.families.layout import HEAD, Shapes, Unknown, heads_in

Config = dict[str, Any]
_ATTENTION, _T5_BLOCK = "layers.0.self_attn", "encoder.block.{}.layer.0.SelfAttention"
_GEMMA = ("embed_tokens.weight", "layers.0.post_feedforward_layernorm.weight", f"{_ATTENTION}.q_norm.weight")
_DEEPSTACK = {24: [5, 11, 17], 27: [8, 16, 24]}
"""By the depth of Qwen3-VL's vision tower, the blocks whose results go to the language model."""


@dataclass(frozen=True)
class TextEncoder:
    name: str
    class_name: str
    model_type: str
    """That of the language model's own configuration."""
    marker_keys: tuple[str, ...]
    """As ``checkpoints/text_encoders.py`` spells keys: without ``model.`` and its like."""
    config_of: Callable[[Shapes], Config]
    may_be_cut: bool = False
    """Whether its files may lack the last layers, which their denoiser does not read."""


def _published(name: str, size: int, values: Mapping[int, Any]) -> Any:
    return values.get(size, Unknown(f"its {name} is {size}, not {' or '.join(map(str, values))}"))


def _decoder(file: Shapes, head: int, eps: float = 1e-6) -> Config:
    return {
        "vocab_size": file.rows("embed_tokens"),
        "hidden_size": file.rows("layers.0.input_layernorm"),
        "intermediate_size": file.rows("layers.0.mlp.up_proj"),
        "num_hidden_layers": file.count("layers."),
        "num_attention_heads": heads_in(file.rows(f"{_ATTENTION}.q_proj"), head),
        "num_key_value_heads": heads_in(file.rows(f"{_ATTENTION}.k_proj"), head),
        "head_dim": head,
        "rms_norm_eps": eps,
    }


def _with_norms(file: Shapes) -> Config:
    """The norm of the queries shows the size of a head."""
    return _decoder(file, file.rows(f"{_ATTENTION}.q_norm"))


def _rope(theta: float, **more: Any) -> Config:
    return {"rope_type": "default", "rope_theta": theta, **more}


def _qwen3(file: Shapes) -> Config:
    """Qwen3-VL without its vision tower has the same tensors, and another rotary embedding."""
    is_part = any("language_model." in key for key in file.keys)
    rope = Unknown("they are under language_model, as Qwen3-VL's are") if is_part else _rope(1e6)
    return _with_norms(file) | {"rope_parameters": rope, "max_position_embeddings": 40960}


def _tower(file: Shapes, up: str) -> Config:
    width, channels, frames, patch, _ = file.shape("visual.patch_embed.proj.weight")
    return {
        "depth": file.count("visual.blocks."),
        "hidden_size": width,
        "intermediate_size": file.shape(f"visual.blocks.0.mlp.{up}.bias")[0],
        "in_channels": channels,
        "temporal_patch_size": frames,
        "patch_size": patch,
        "num_heads": 16,
        "out_hidden_size": file.rows("layers.0.input_layernorm"),
    }


def _qwen25_vl(file: Shapes) -> Config:
    text, vision = _decoder(file, HEAD), _tower(file, "up_proj")
    text |= {"rope_parameters": _rope(1e6, mrope_section=[16, 24, 24]), "max_position_embeddings": 128000}
    vision["fullatt_block_indexes"] = _published(
        "vision tower's depth", vision["depth"], {32: [7, 15, 23, 31]}
    )
    return {"text_config": text, "vision_config": vision | {"tokens_per_second": 2}}


def _qwen3_vl(file: Shapes) -> Config:
    text, vision = _with_norms(file), _tower(file, "linear_fc1")
    rope = _rope(5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
    text |= {"rope_parameters": _published("head size", text["head_dim"], {HEAD: rope})}
    text |= {"max_position_embeddings": 262144} | (
        {"num_hidden_layers": 64} if text["hidden_size"] == 5120 else {}
    )
    vision["deepstack_visual_indexes"] = _published("vision tower's depth", vision["depth"], _DEEPSTACK)
    vision["num_position_embeddings"] = file.rows("visual.pos_embed")
    return {"text_config": text, "vision_config": vision}


def _mistral(file: Shapes) -> Config:
    """Llama has the same keys. So has Mistral Nemo, at the same width, with a narrower feed-forward layer."""
    config = _decoder(file, HEAD, eps=1e-5)
    rope = _published("feed-forward width", config["intermediate_size"], {32768: _rope(1e9)})
    whole = {"num_hidden_layers": 40, "max_position_embeddings": 131072}
    return config | whole | {"rope_parameters": rope, "sliding_window": None}


def _gemma3(file: Shapes) -> Config:
    config = _with_norms(file)
    rope = {"sliding_attention": _rope(1e4), "full_attention": _rope(1e6, rope_type="linear", factor=8.0)}
    rope = _published("width", config["hidden_size"], {2560: rope, 3840: rope})
    return config | {"rope_parameters": rope, "sliding_window": 1024, "query_pre_attn_scalar": 256}


def _gemma4(file: Shapes) -> Config:
    """A layer that attends to every token takes its keys as its values."""
    config = _with_norms(file)
    slides = [f"layers.{i}.self_attn.v_proj.weight" in file for i in range(config["num_hidden_layers"])]
    if all(slides):
        return config | {"layer_types": Unknown("all its layers have a v_proj")}
    full = f"layers.{slides.index(False)}.self_attn"
    return config | {
        "sliding_window": _published("width", config["hidden_size"], {3840: 1024}),
        "layer_types": ["sliding_attention" if is_local else "full_attention" for is_local in slides],
        "attention_k_eq_v": True,
        "global_head_dim": (head := file.rows(f"{full}.q_norm")),
        "num_global_key_value_heads": heads_in(file.rows(f"{full}.k_proj"), head),
    }


def _t5(file: Shapes) -> Config:
    buckets, heads = file.shape(f"{_T5_BLOCK.format(0)}.relative_attention_bias.weight")
    return {
        "vocab_size": file.rows("shared" if "shared.weight" in file else "encoder.embed_tokens"),
        "d_model": file.rows("encoder.final_layer_norm"),
        "d_kv": file.rows(f"{_T5_BLOCK.format(0)}.q") // heads,
        "d_ff": file.rows("encoder.block.0.layer.1.DenseReluDense.wi_1"),
        "num_layers": file.count("encoder.block."),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def _clip(file: Shapes) -> Config:
    tokens, width = file.shape("embeddings.token_embedding.weight")
    return {
        "vocab_size": tokens,
        "hidden_size": width,
        "hidden_act": _published("width", width, {768: "quick_gelu"}),
        "intermediate_size": file.rows("encoder.layers.0.mlp.fc1"),
        "num_hidden_layers": file.count("encoder.layers."),
        "num_attention_heads": 12,
        "max_position_embeddings": file.rows("embeddings.position_embedding"),
        # As published. transformers then pools at the greatest id, which is that of the end of the text.
        "eos_token_id": 2,
    }


_GATED = "encoder.block.0.layer.1.DenseReluDense.wi_1.weight"
TEXT_ENCODERS = (
    TextEncoder(
        "Qwen3-VL",
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl_text",
        (f"{_ATTENTION}.q_norm.weight", "visual.deepstack_merger_list.0.norm.weight"),
        _qwen3_vl,
        may_be_cut=True,
    ),
    TextEncoder(
        "Qwen2.5-VL",
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl_text",
        (f"{_ATTENTION}.k_proj.bias", "visual.blocks.0.mlp.up_proj.bias"),
        _qwen25_vl,
    ),
    TextEncoder(
        "Gemma 4",
        "Gemma4UnifiedTextModel",
        "gemma4_unified_text",
        (*_GEMMA, "layers.0.layer_scalar"),
        _gemma4,
    ),
    TextEncoder("Gemma 3", "Gemma3TextModel", "gemma3_text", _GEMMA, _gemma3),
    TextEncoder(
        "Qwen3", "Qwen3Model", "qwen3", ("embed_tokens.weight", f"{_ATTENTION}.q_norm.weight"), _qwen3
    ),
    TextEncoder(
        "Mistral Small 3",
        "MistralModel",
        "mistral",
        ("embed_tokens.weight", f"{_ATTENTION}.q_proj.weight", "layers.0.mlp.up_proj.weight"),
        _mistral,
        may_be_cut=True,
    ),
    TextEncoder(
        "UMT5",
        "UMT5EncoderModel",
        "umt5",
        (_GATED, f"{_T5_BLOCK.format(1)}.relative_attention_bias.weight"),
        _t5,
    ),
    TextEncoder("T5", "T5EncoderModel", "t5", (_GATED,), _t5),
    TextEncoder(
        "CLIP-L",
        "CLIPTextModel",
        "clip_text_model",
        ("embeddings.token_embedding.weight", "encoder.layers.0.mlp.fc1.weight"),
        _clip,
    ),
)
"""A file is of the first whose keys it has."""
