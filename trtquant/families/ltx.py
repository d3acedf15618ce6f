"""LTX-2's transformer of video and audio, and the text connectors that its full checkpoints also hold."""

from collections.abc import Sequence
from typing import Any

import torch

from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.core.sizes import SizeRange
from trtquant.families.diffusion import Denoiser, sides, usual
from trtquant.families.family import Input, SizeOptions, constant, uniform
from trtquant.families.layout import IN_HEADER, Layout, Shapes, Unknown, heads_in
from trtquant.ops.modules import float_type

_SIDES, _FRAMES, _FPS = (SizeRange(256, 512, 1088), SizeRange(256, 768, 1920)), SizeRange(1, 121, 241), 24
_TEXT_STATES = 49
"""The connectors read the embeddings of the text encoder, and the result of each of its 48 layers."""


class _Settings(json_metadata.Lenient):
    """What no shape shows, with its published values. The authors' files state it in their header."""

    rope_type: str = "split"
    frequencies_precision: str | bool | None = "float64"
    positional_embedding_theta: float = 10000.0
    positional_embedding_max_pos: Sequence[int] = (20, 2048, 2048)
    audio_positional_embedding_max_pos: Sequence[int] = (20,)
    connector_positional_embedding_max_pos: Sequence[int] = (4096,)
    timestep_scale_multiplier: float = 1000
    av_ca_timestep_scale_multiplier: float = 1000
    norm_eps: float = 1e-6
    attention_head_dim: int = 128
    audio_attention_head_dim: int = 64
    connector_attention_head_dim: int = 128
    use_middle_indices_grid: bool = True
    causal_temporal_positioning: bool = True


def _settings(file: Shapes) -> _Settings:
    settings = json_metadata.validated(_Settings, file.stated(), IN_HEADER)
    if not (settings.use_middle_indices_grid and settings.causal_temporal_positioning):
        raise InputError(
            f"{IN_HEADER} asks for rotary positions that diffusers lacks. Use a published LTX-2."
        )
    return settings


def _rope(settings: _Settings) -> dict[str, Any]:
    return {
        "rope_type": settings.rope_type,
        "rope_theta": settings.positional_embedding_theta,
        "rope_double_precision": settings.frequencies_precision == "float64",
    }


def _attention(file: Shapes, layer: str, head: int) -> tuple[int | Unknown, int, bool]:
    """The number of heads, their size, and whether each has a gate, which shows their number."""
    width, is_gated = file.rows(f"{layer}.to_q"), f"{layer}.to_gate_logits.weight" in file
    head = width // file.rows(f"{layer}.to_gate_logits") if is_gated else head
    return heads_in(width, head), head, is_gated


def _config(file: Shapes) -> dict[str, Any]:
    settings, block = _settings(file), "transformer_blocks.0"
    frames, height, width = settings.positional_embedding_max_pos
    has_captions = "caption_projection.linear_1.weight" in file
    config = _rope(settings) | {
        "num_layers": file.count("transformer_blocks."),
        "pos_embed_max_pos": frames,
        "base_height": height,
        "base_width": width,
        "audio_pos_embed_max_pos": settings.audio_positional_embedding_max_pos[0],
        "timestep_scale_multiplier": settings.timestep_scale_multiplier,
        "cross_attn_timestep_scale_multiplier": settings.av_ca_timestep_scale_multiplier,
        "norm_eps": settings.norm_eps,
        "use_prompt_embeddings": has_captions,
        "use_prompt_adaln_single": "prompt_adaln.linear.weight" in file,
        "use_keyframes_abs_pos_embedding": "keyframes_abs_pos_embedding" in file,
    }
    if has_captions:
        config["caption_channels"] = file.columns("caption_projection.linear_1")
    for stream, usual_head in (
        ("", settings.attention_head_dim),
        ("audio_", settings.audio_attention_head_dim),
    ):
        heads, head, is_gated = _attention(file, f"{block}.{stream}attn1", usual_head)
        config |= {
            f"{stream}in_channels": file.columns(f"{stream}patchify_proj"),
            f"{stream}out_channels": file.rows(f"{stream}proj_out"),
            f"{stream}num_attention_heads": heads,
            f"{stream}attention_head_dim": head,
            f"{stream}cross_attention_dim": file.columns(f"{block}.{stream}attn2.to_k"),
            f"{stream}gated_attn": is_gated,
            f"{stream}cross_attn_mod": file.shape(f"{block}.{stream}scale_shift_table")[0] == 9,
            f"{stream}ff_bias": f"{block}.{stream}ff.net.2.bias" in file,
        }
    # From 2.3 on, the published configurations choose the processor that spatio-temporal guidance needs.
    return config | {"perturbed_attn": config["cross_attn_mod"]}


def _connectors_config(file: Shapes) -> dict[str, Any]:
    settings, has_two = _settings(file), "video_text_proj_in.weight" in file
    projection = "video_text_proj_in" if has_two else "text_proj_in"
    rows, columns = file.shape(f"{projection}.weight")
    unknown = Unknown(f"its projection does not read {_TEXT_STATES} hidden states")
    text_width = rows if not has_two else unknown if columns % _TEXT_STATES else columns // _TEXT_STATES
    config = _rope(settings) | {
        "caption_channels": text_width,
        "text_proj_in_factor": unknown if isinstance(text_width, Unknown) else columns // text_width,
        "per_modality_projections": has_two,
        "proj_bias": f"{projection}.bias" in file,
        "connector_rope_base_seq_len": settings.connector_positional_embedding_max_pos[0],
    }
    for stream in ("video", "audio"):
        name = f"{stream}_connector"
        layer = f"{name}.transformer_blocks.0.attn1"
        heads, head, is_gated = _attention(file, layer, settings.connector_attention_head_dim)
        config |= {
            f"{name}_num_attention_heads": heads,
            f"{name}_attention_head_dim": head,
            f"{name}_num_layers": file.count(f"{name}.transformer_blocks."),
            f"{name}_num_learnable_registers": file.shape(f"{name}.learnable_registers")[0],
            f"{stream}_gated_attn": is_gated,
            f"{stream}_hidden_dim": file.rows(f"{layer}.to_q"),
        }
    return config


def _call(model: Any, asked: SizeOptions) -> dict[str, Any]:
    config, dtype = model.config, float_type(model)
    depth, pixels, _ = config.vae_scale_factors
    height, width = usual(*sides(asked, _SIDES, pixels))
    # Classifier-free guidance doubles the batch.
    batch, shown = usual(asked.axis("batch", SizeRange(1, 1, 2)), asked.axis("frames", _FRAMES))
    (tokens,), frames = usual(asked.axis("tokens", SizeRange(1, 1024, 1024))), (shown - 1) // depth + 1
    per_second = config.audio_sampling_rate / config.audio_hop_length / config.audio_scale_factor
    sounds = max(1, round(shown / _FPS * per_second))
    timestep = Input((batch,), torch.float32, uniform(1000))
    inputs = {"timestep": timestep, "sigma": timestep, "use_cross_timestep": True}
    inputs |= {"num_frames": frames, "height": height, "width": width, "audio_num_frames": sounds}
    for stream, length in (("", frames * height * width), ("audio_", sounds)):
        text_width = config[
            "caption_channels" if config.use_prompt_embeddings else f"{stream}cross_attention_dim"
        ]
        inputs |= {
            f"{stream}hidden_states": Input((batch, length, config[f"{stream}in_channels"]), dtype),
            f"{stream}encoder_hidden_states": Input((batch, tokens, text_width), dtype),
            f"{stream}encoder_attention_mask": Input((batch, tokens), torch.int64, constant(1)),
        }
    return {"hidden_states": inputs["hidden_states"], **inputs}


LTX2 = Denoiser(
    name="LTX-2",
    class_name="LTX2VideoTransformer3DModel",
    marker_keys=("patchify_proj.weight", "audio_patchify_proj.weight", "adaln_single.linear.weight"),
    config_of=_config,
    call=_call,
    needs_blocks=True,
    mends={"prompt_adaln_single.": "prompt_adaln."},
)
CONNECTORS = Layout(
    name="LTX-2's text connectors",
    class_name="LTX2TextConnectors",
    marker_keys=("model.diffusion_model.video_embeddings_connector.learnable_registers",),
    config_of=_connectors_config,
    # diffusers has no mapping for them.
    mends={
        "model.diffusion_model.video_embeddings_connector.": "video_connector.",
        "model.diffusion_model.audio_embeddings_connector.": "audio_connector.",
        "text_embedding_projection.": "",
        "aggregate_embed.": "text_proj_in.",
        ".transformer_1d_blocks.": ".transformer_blocks.",
        ".q_norm.": ".norm_q.",
        ".k_norm.": ".norm_k.",
    },
    only=(
        "video_connector.",
        "audio_connector.",
        "text_proj_in.",
        "video_text_proj_in.",
        "audio_text_proj_in.",
    ),
)
