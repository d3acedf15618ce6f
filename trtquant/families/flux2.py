"""FLUX.2's transformer, with klein."""

from typing import Any

import torch

from trtquant.core.sizes import SizeRange
from trtquant.families.diffusion import Denoiser
from trtquant.families.family import Input, SizeOptions, constant, uniform
from trtquant.families.flux import NORM_SCALES, shared_config, streams
from trtquant.families.layout import Shapes
from trtquant.ops.modules import float_type


def _config(file: Shapes) -> dict[str, Any]:
    return shared_config(file) | {
        "timestep_guidance_channels": file.columns("time_in.in_layer"),
        "mlp_ratio": file.columns("double_blocks.0.img_mlp.2") / file.rows("img_in"),
    }


def _call(model: Any, asked: SizeOptions) -> dict[str, Input]:
    config, dtype, axes = model.config, float_type(model), len(model.config.axes_dims_rope)
    inputs, (batch, height, patches, tokens) = streams(model, asked, SizeRange(1, 512, 512))
    inputs |= {
        "timestep": Input((batch,), dtype, uniform(1)),
        "img_ids": Input((batch, patches, axes), torch.int64, uniform(height.sizes.usual)),
        "txt_ids": Input((batch, tokens, axes), torch.int64, uniform(tokens.sizes.usual)),
    }
    if config.guidance_embeds:
        inputs["guidance"] = Input((batch,), torch.float32, constant(4))
    return inputs


FLUX2 = Denoiser(
    name="FLUX.2",
    class_name="Flux2Transformer2DModel",
    marker_keys=("img_in.weight", "double_stream_modulation_img.lin.weight", "txt_in.weight"),
    config_of=_config,
    call=_call,
    mends=NORM_SCALES,
    renames=(
        ("_norm.scale", "_norm.weight"),
        ("double_blocks.", "transformer_blocks."),
        ("single_blocks.", "single_transformer_blocks."),
        ("img_attn.qkv", "attn.to_q"),
        ("txt_attn.qkv", "attn.add_q_proj"),
    ),
)
