"""Krea 2's transformer. It reads several hidden states of its text encoder for each token."""

from typing import Any

import torch

from trtquant.core.sizes import SizeRange
from trtquant.families.diffusion import PICTURE, Denoiser, latent_sides, usual
from trtquant.families.family import Input, SizeOptions, constant, uniform
from trtquant.families.layout import Shapes, rotary_axes
from trtquant.ops.modules import float_type


def _config(file: Shapes) -> dict[str, Any]:
    config = {
        "in_channels": file.columns("first"),
        "num_layers": file.count("blocks."),
        "timestep_embed_dim": file.columns("tmlp.0"),
        "text_hidden_dim": file.columns("txtmlp.1"),
        "num_text_layers": file.columns("txtfusion.projector"),
        "num_layerwise_text_blocks": file.count("txtfusion.layerwise_blocks."),
        "num_refiner_text_blocks": file.count("txtfusion.refiner_blocks."),
    }
    for stream, block in (("text_", "txtfusion.refiner_blocks.0"), ("", "blocks.0")):
        (head,) = file.shape(f"{block}.attn.qknorm.qnorm.scale")
        config[f"{stream}num_attention_heads"] = file.rows(f"{block}.attn.wq") // head
        config[f"{stream}num_key_value_heads"] = file.rows(f"{block}.attn.wk") // head
        config[f"{stream}intermediate_size"] = file.rows(f"{block}.mlp.up")
    return {**config, "attention_head_dim": head, **rotary_axes(head)}


def _call(model: Any, asked: SizeOptions) -> dict[str, Input]:
    config, dtype = model.config, float_type(model)
    height, width = usual(*latent_sides(model, asked, PICTURE, pixels=8, patch=2))
    batch, tokens = usual(asked.batch(1), asked.axis("tokens", SizeRange(1, 512, 512)))
    return {
        "hidden_states": Input((batch, height * width, config.in_channels), dtype),
        "encoder_hidden_states": Input(
            (batch, tokens, config.num_text_layers, config.text_hidden_dim), dtype
        ),
        "timestep": Input((batch,), dtype, uniform(1)),
        "position_ids": Input((tokens + height * width, 3), torch.float32, uniform(height)),
        "encoder_attention_mask": Input((batch, tokens), torch.bool, constant(1)),
    }


KREA2 = Denoiser(
    name="Krea 2",
    class_name="Krea2Transformer2DModel",
    marker_keys=("first.weight", "txtfusion.projector.weight", "blocks.0.attn.wq.weight"),
    config_of=_config,
    call=_call,
    needs_blocks=True,
    mends={"norm.weight": "norm.scale", "txtmlp.0.weight": "txtmlp.0.scale"},
)
