"""FLUX.1's transformer from diffusers, with random weights."""

from pathlib import Path

import random_files
import torch
from diffusers import FluxTransformer2DModel
from torch import nn
from torch.export import Dim

import trtquant

FULL = {"num_layers": 19, "num_single_layers": 38, "guidance_embeds": True}
"""With diffusers' other defaults, 11.9 billion weights."""
BLOCKS = {"num_layers": 1, "num_single_layers": 1}
"""One block of each kind, at full width."""
TINY = BLOCKS | {
    "num_attention_heads": 2,
    "joint_attention_dim": 256,
    "pooled_projection_dim": 256,
    "in_channels": 256,
}


def dense(config, dtype=torch.bfloat16):
    model = skeleton(config, dtype).to_empty(device="cpu")
    for weight in model.parameters():
        weight.data.normal_(0, weight.shape[-1] ** -0.5)
    return model, call(model)


def quantized(recipe, config, dtype=torch.bfloat16):
    from trtquant.recipes.calibration_data import Data
    from trtquant.recipes.quantize import Quantization

    model, example = dense(config, dtype)
    return Quantization(recipe).apply(model, Data.of_call(**example["kwargs"])), example


def skeleton(config, dtype=torch.bfloat16):
    with torch.device("meta"):
        return nn.Module.to(FluxTransformer2DModel(**config), dtype).eval()


def call(model):
    """One image of 256 to 4096 patches, and a prompt of up to 512 tokens."""
    config, patches, tokens = model.config, Dim("patches", min=256, max=4096), Dim("tokens", min=2, max=512)
    shapes = {
        "hidden_states": ((1, 256, config.in_channels), {1: patches}),
        "encoder_hidden_states": ((1, 16, config.joint_attention_dim), {1: tokens}),
        "pooled_projections": ((1, config.pooled_projection_dim), None),
        "timestep": ((1,), None),
        "img_ids": ((256, 3), {0: patches}),
        "txt_ids": ((16, 3), {0: tokens}),
        **({"guidance": ((1,), None)} if config.guidance_embeds else {}),
    }
    dtype = model.transformer_blocks[0].attn.norm_q.weight.dtype
    return {
        "kwargs": {name: torch.rand(shape).to(dtype) for name, (shape, _) in shapes.items()},
        "dynamic_shapes": {name: axes for name, (_, axes) in shapes.items()},
    }


def largest(example):
    """That call with its largest sizes, fixed. Stock Torch-TensorRT cannot convert the dynamic one."""
    kwargs = dict(example["kwargs"])
    for name, axes in example["dynamic_shapes"].items():
        shape = [(axes or {})[i].max if i in (axes or {}) else n for i, n in enumerate(kwargs[name].shape)]
        kwargs[name] = torch.rand(shape).to(kwargs[name].dtype)
    return {"kwargs": kwargs}


def step(model, side, tokens, dtype=torch.bfloat16):
    """The pipeline's call, for a picture of ``side`` by ``side`` patches."""
    config, steps = model.config, torch.arange(side)
    return {
        "hidden_states": torch.randn(1, side * side, config.in_channels, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, tokens, config.joint_attention_dim, dtype=dtype),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim, dtype=dtype),
        "timestep": torch.full((1,), 0.75, dtype=dtype),
        "guidance": torch.full((1,), 3.5) if config.guidance_embeds else None,
        "img_ids": torch.cartesian_prod(steps[:1], steps, steps).to(dtype),
        "txt_ids": torch.zeros(tokens, 3, dtype=dtype),
        "return_dict": False,
    }


def write_nf4(config, directory: Path) -> int:
    """Gives the number of weights."""
    return random_files.write(skeleton(config), "nf4", directory / "model.safetensors")


def load(config, directory: Path):
    return trtquant.load(directory, into=skeleton(config))
