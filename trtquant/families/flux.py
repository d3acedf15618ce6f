"""FLUX.1's transformer. It takes an image as a sequence of 2x2 latent patches, and the position of each."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from trtquant.core.errors import InputError
from trtquant.core.sizes import SizeRange
from trtquant.families.diffusion import Denoiser, ShapeOf, count, latent_sides
from trtquant.families.family import Input, SizeOptions, constant, uniform
from trtquant.ops.modules import float_type

_SIDE = SizeRange(256, 1024, 1536)
_STREAM_LAYERS = ("mod.lin", "attn.qkv", "attn.proj", "mlp.0", "mlp.2")
_LINEAR1_ROWS = 7 * 3072
"""diffusers splits ``linear1`` at sizes that are hard-coded for the full-size model."""


class Flux(Denoiser):
    name, class_name = "FLUX", "FluxTransformer2DModel"
    marker_keys = ("img_in.weight", "vector_in.in_layer.weight", "double_blocks.0.img_attn.qkv.weight")

    def inputs(self, model: Any, asked: SizeOptions) -> dict[str, Input]:
        config, dtype, batch = model.config, float_type(model), asked.batch(1)
        height, width = latent_sides(model, asked, (_SIDE, _SIDE), pixels=8, patch=2)
        patches, tokens = height.times(width), asked.axis("tokens", SizeRange(1, 512, 512))
        axes = len(config.axes_dims_rope)
        inputs = {
            "hidden_states": Input((batch, patches, config.in_channels), dtype),
            "encoder_hidden_states": Input((batch, tokens, config.joint_attention_dim), dtype),
            "pooled_projections": Input((batch, config.pooled_projection_dim), dtype),
            "timestep": Input((batch,), dtype, uniform(1)),
            "img_ids": Input((patches, axes), dtype, uniform(height.sizes.usual)),
            "txt_ids": Input((tokens, axes), dtype, constant(0)),
        }
        if config.guidance_embeds:
            inputs["guidance"] = Input((batch,), torch.float32, constant(3.5))
        return inputs

    def config_of(self, keys: Collection[str], shape: ShapeOf) -> dict[str, Any]:
        width, channels = shape("img_in.weight")
        norm = "double_blocks.0.img_attn.norm.query_norm"
        (head,) = shape(f"{norm}.weight" if f"{norm}.weight" in keys else f"{norm}.scale")
        if head != 128:
            raise InputError(
                f"its head size is {head}, not 128, so its rotary axes cannot be inferred. Give the model's "
                "diffusers directory as SOURCE and this file with --weights, or pass into=."
            )
        return {
            "in_channels": channels,
            "out_channels": shape("final_layer.linear.weight")[0],
            "num_layers": count(keys, "double_blocks."),
            "num_single_layers": count(keys, "single_blocks."),
            "num_attention_heads": width // head,
            "joint_attention_dim": shape("txt_in.weight")[1],
            "pooled_projection_dim": shape("vector_in.in_layer.weight")[1],
            "guidance_embeds": "guidance_in.in_layer.weight" in keys,
        }

    def original_keys(self, model: Any) -> Iterable[str]:
        layers = ["img_in", "txt_in", "final_layer.linear", "final_layer.adaLN_modulation.1"]
        layers += [f"{name}_in.{io}_layer" for name in ("time", "vector", "guidance") for io in ("in", "out")]
        norms = []
        for i in range(model.config.num_layers):
            for stream in (f"double_blocks.{i}.img", f"double_blocks.{i}.txt"):
                layers += [f"{stream}_{name}" for name in _STREAM_LAYERS]
                norms.append(f"{stream}_attn.norm")
        for i in range(model.config.num_single_layers):
            layers += [f"single_blocks.{i}.{name}" for name in ("modulation.lin", "linear1", "linear2")]
            norms.append(f"single_blocks.{i}.norm")
        yield from (f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias"))
        yield from (f"{norm}.{kind}_norm.scale" for norm in norms for kind in ("query", "key"))

    def _rows(self, key: str) -> int:
        return _LINEAR1_ROWS if key.endswith((".linear1.weight", ".linear1.bias")) else super()._rows(key)

    def _converted(self, converters: Any, tensors: dict[str, Tensor], config: Any) -> Any:
        """ComfyUI may save a norm's ``scale`` as ``weight``, and diffusers knows only the first name."""
        named = {key.replace("_norm.weight", "_norm.scale"): rows for key, rows in tensors.items()}
        return converters.convert_flux_transformer_checkpoint_to_diffusers(named)
