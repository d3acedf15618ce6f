"""FLUX 3's transformer. Its distilled variant also takes the timestep that a step jumps to."""

from typing import Any

import torch

from trtquant.core.sizes import SizeRange
from trtquant.families.diffusion import Denoiser
from trtquant.families.family import Input, SizeOptions, uniform
from trtquant.families.flux import NORM_SCALES, streams
from trtquant.families.layout import Shapes, rotary_axes
from trtquant.ops.modules import float_type


def _config(file: Shapes) -> dict[str, Any]:
    width, channels = file.shape("emb_in.image.weight")
    (head,) = file.shape("single_blocks.0.norm.query_norm.scale")
    return {
        "in_channels": channels,
        "cond_in_channels": file.columns("emb_in.image_cond"),
        "num_layers": file.count("txt_mode_blocks."),
        "num_single_layers": file.count("single_blocks."),
        "num_attention_heads": width // head,
        "attention_head_dim": head,
        "joint_attention_dim": file.columns("txt_in"),
        "timestep_channels": file.columns("time_in.in_layer"),
        "mlp_ratio": file.columns("single_blocks.0.mlp_out") / width,
        "flow_map": "ref_time_in.in_layer.weight" in file,
        **rotary_axes(head),
    }


def _call(model: Any, asked: SizeOptions) -> dict[str, Input]:
    config, dtype, axes = model.config, float_type(model), len(model.config.axes_dims_rope)
    inputs, (batch, height, patches, tokens) = streams(model, asked, SizeRange(80, 160, 560))
    inputs |= {
        "timestep": Input((batch,), dtype, uniform(1)),
        "img_ids": Input((patches, axes), torch.float32, uniform(height.sizes.usual)),
        "txt_ids": Input((tokens, axes), torch.float32, uniform(tokens.sizes.usual)),
    }
    if config.flow_map:
        inputs["target_timestep"] = inputs["timestep"]
    return inputs


FLUX3 = Denoiser(
    name="FLUX 3",
    class_name="Flux3Transformer2DModel",
    marker_keys=("emb_in.image.weight", "content_mode_blocks.image.0.attn_out.weight"),
    config_of=_config,
    call=_call,
    mends=NORM_SCALES,
    fused={".qkv.": (".q_proj.", ".k_proj.", ".v_proj.")},
)
