"""Wan's video transformer.

Wan's VAE encodes the first frame as one latent frame, and every four frames after it as one more.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from trtquant.core.sizes import SizeRange
from trtquant.families.diffusion import Denoiser, ShapeOf, count, latent_sides
from trtquant.families.family import Axis, Input, SizeOptions, uniform
from trtquant.ops.modules import float_type

_SIDES, _FRAMES = (SizeRange(256, 480, 832), SizeRange(256, 832, 832)), SizeRange(1, 81, 81)
_HEAD, _CLIP_TOKENS = 128, 257
_CHANNELS_OF_5B = 48
"""Identifies Wan 2.2's 5B model, whose VAE downsamples by 16 and which takes a timestep per patch."""


class Wan(Denoiser):
    name, class_name = "Wan", "WanTransformer3DModel"
    marker_keys = ("patch_embedding.weight", "head.modulation", "blocks.0.self_attn.q.weight")

    def inputs(self, model: Any, asked: SizeOptions) -> dict[str, Input]:
        config, dtype, batch = model.config, float_type(model), asked.batch(1)
        is_5b, (depth, patch, _) = config.out_channels == _CHANNELS_OF_5B, config.patch_size
        height, width = latent_sides(model, asked, _SIDES, pixels=16 if is_5b else 8, patch=patch)
        frames = asked.axis("frames", _FRAMES, least=4 * depth - 3).mapped(lambda n: (n // 4 + 1) // depth)
        latents = _times(frames, depth), _times(height, patch), _times(width, patch)
        steps = (batch, frames.times(height).times(width)) if is_5b else (batch,)
        # An image-to-video model separates image tokens from text tokens by assuming 512 of the latter.
        tokens = asked.axis("tokens", SizeRange(1, 512, 512)) if config.image_dim is None else 512
        inputs = {
            "hidden_states": Input((batch, config.in_channels, *latents), dtype),
            "timestep": Input(steps, torch.float32, uniform(1000)),
            "encoder_hidden_states": Input((batch, tokens, config.text_dim), dtype),
        }
        if config.image_dim is not None:
            # A model that takes a first and a last frame has two image embeddings for each video.
            rows = batch if config.pos_embed_seq_len is None else batch.mapped(lambda n: 2 * n, 2)
            inputs["encoder_hidden_states_image"] = Input((rows, _CLIP_TOKENS, config.image_dim), dtype)
        return inputs

    def config_of(self, keys: Collection[str], shape: ShapeOf) -> dict[str, Any]:
        width, channels, *patch = shape("patch_embedding.weight")
        config = {
            "patch_size": patch,
            "num_attention_heads": width // _HEAD,
            "attention_head_dim": _HEAD,
            "in_channels": channels,
            "out_channels": shape("head.head.weight")[0] // math.prod(patch),
            "text_dim": shape("text_embedding.0.weight")[1],
            "freq_dim": shape("time_embedding.0.weight")[1],
            "ffn_dim": shape("blocks.0.ffn.0.weight")[0],
            "num_layers": count(keys, "blocks."),
        }
        if "img_emb.proj.0.weight" in keys:
            config |= {"image_dim": shape("img_emb.proj.0.weight")[0], "added_kv_proj_dim": width}
        if "img_emb.emb_pos" in keys:
            config["pos_embed_seq_len"] = shape("img_emb.emb_pos")[1]
        return config

    def original_keys(self, model: Any) -> Iterable[str]:
        layers = ["patch_embedding", "time_projection.1", "head.head", "img_emb.proj.1", "img_emb.proj.3"]
        layers += [f"{kind}_embedding.{i}" for kind in ("time", "text") for i in (0, 2)]
        inner = [f"{kind}_attn.{name}" for kind in ("self", "cross") for name in "qkvo"]
        inner += ["cross_attn.k_img", "cross_attn.v_img", "ffn.0", "ffn.2", "norm3", "cross_attn.norm_k_img"]
        inner += [f"{kind}_attn.norm_{name}" for kind in ("self", "cross") for name in "qk"]
        layers += ["img_emb.proj.0", "img_emb.proj.4"]
        layers += [f"blocks.{i}.{name}" for i in range(model.config.num_layers) for name in inner]
        owners = ["head", *(f"blocks.{i}" for i in range(model.config.num_layers))]
        return [*(f"{layer}.weight" for layer in layers), *(f"{owner}.modulation" for owner in owners)]

    def _converted(self, converters: Any, tensors: dict[str, Tensor], config: Any) -> Any:
        return converters.convert_wan_transformer_to_diffusers(tensors)


def _times(patches: Axis, size: int) -> Axis:
    return patches.mapped(lambda n: n * size, size)
