"""Qwen-Image's transformer from diffusers. With 60 blocks it has 20.4 billion weights."""

import torch
from accelerate import init_empty_weights
from diffusers import QwenImageTransformer2DModel
from diffusers.models.modeling_utils import no_init_weights
from torch import nn


def skeleton(depth):
    """As ``from_pretrained`` makes it. The rotary tables, which no checkpoint holds, have their values."""
    with no_init_weights(), init_empty_weights():
        return nn.Module.to(QwenImageTransformer2DModel(num_layers=depth), torch.bfloat16).eval()


def step(model, side, tokens, dtype=torch.bfloat16):
    """The pipeline's call, for a picture of ``side`` by ``side`` patches and a prompt with some padding."""
    config = model.config
    return {
        "hidden_states": torch.randn(1, side * side, config.in_channels, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, tokens, config.joint_attention_dim, dtype=dtype),
        "encoder_hidden_states_mask": torch.arange(tokens)[None] < tokens * 3 // 4,
        "timestep": torch.full((1,), 0.75, dtype=dtype),
        "img_shapes": [[(1, side, side)]],
        "return_dict": False,
    }
