"""FLUX.1's transformer from diffusers, with random weights. As NF4 they go to disk one layer at a time."""

import json
from pathlib import Path

import bitsandbytes as bnb
import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import save_file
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


def write_nf4(config, directory: Path) -> int:
    """A shard for each layer, in bitsandbytes' own keys. Gives the number of weights."""
    model, shards, weights = skeleton(config), {}, 0
    _, sample = bnb.functional.quantize_4bit(torch.randn(256, 64), quant_type="nf4", compress_statistics=True)
    for index, (name, module) in enumerate(model.named_modules()):
        tensors = {
            key: torch.randn(value.shape, dtype=value.dtype) / 10
            for key, value in module.named_parameters(recurse=False)
            if key != "weight" or not isinstance(module, nn.Linear)
        }
        if isinstance(module, nn.Linear):
            tensors |= _random_nf4(module.weight, sample)
            weights += module.weight.numel()
        if tensors:
            tensors = {f"{name}.{key}": value for key, value in tensors.items()}
            save_file(tensors, directory / f"{index}.safetensors")
            shards |= dict.fromkeys(tensors, f"{index}.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return weights


def load(config, directory: Path):
    return trtquant.load(directory, into=skeleton(config))


def _random_nf4(like, sample):
    blocks = like.numel() // 64
    nested = bnb.functional.QuantState(
        torch.rand(-(-blocks // 256)) / 50, blocksize=256, code=sample.state2.code, dtype=torch.float32
    )
    state = bnb.functional.QuantState(
        _random_bytes(blocks),
        like.shape,
        sample.code,
        64,
        "nf4",
        like.dtype,
        0.03 + torch.rand(()) / 50,
        nested,
    )
    tensors = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    return tensors | {"weight": _random_bytes(32 * blocks).view(-1, 1)}


def _random_bytes(count):
    words = torch.empty(-(-count // 8), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8)[:count].clone()
