"""Writes small diffusion models as their libraries and authors save them."""

from functools import partial

import denoisers
import torch
import zoo
from models import bnb_weight, linear4bit
from saved import comfyui, state_of
from torch import nn

WRITERS = {
    "nf4": state_of(zoo.each_linear(partial(linear4bit, nested=True))),
    "fp8": comfyui(zoo.FP8, "scaled_fp8"),
    "nvfp4": comfyui(zoo.NVFP4, input_scale=0.002),
    "int8": comfyui(zoo.INT8, per_channel=True),
}


def tree(state):
    """Modules with these very keys, of which each matrix is a linear layer's."""
    root = nn.Module()
    for key, tensor in state.items():
        *path, attribute = key.split(".")
        owner, weight = root, state.get(f"{key.rpartition('.')[0]}.weight")
        for depth, name in enumerate(path):
            is_linear = depth == len(path) - 1 and weight is not None and weight.ndim == 2
            if name not in owner._modules:
                owner.add_module(name, nn.Linear(*weight.shape[::-1], False) if is_linear else nn.Module())
            owner = owner._modules[name]
        setattr(owner, attribute, nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def values(model):
    """Each packed weight as its own class decodes it."""
    state = dict(model.named_parameters())
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            is_bnb = hasattr(layer.weight, "quant_state")
            state[f"{name}.weight"] = bnb_weight(layer) if is_bnb else layer.weight.dequantize()
    return state


def write(name, format, directory, prefix="model.diffusion_model.", **changes):
    model = denoisers.MODELS[name]() if not changes else getattr(denoisers, name)(**changes)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) / 20)  # Norms would otherwise all be alike.
    state = {prefix + key: x for key, x in denoisers.ORIGINAL[name](model.state_dict()).items()}
    source = WRITERS[format](tree(state | {"vae.decoder.bias": torch.ones(3)}), None, directory)
    return model, {k.removeprefix(prefix): x for k, x in values(source).items() if not k.startswith("vae.")}
