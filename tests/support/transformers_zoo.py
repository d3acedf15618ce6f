"""Real transformers, small and with random weights, called as their pipelines call them.

`MODELS[name].make()` gives a model, and `MODELS[name].run(model, size, tokens)` gives its outputs. `size` is
0 or 1, and the text encoders ignore it but for their seed. `tokens` is the padded prompt's length, 3 to 600.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import diffusers
import torch
import transformers
import transformers_calls as calls
from diffusers.models.transformers import transformer_flux2
from torch import nn
from transformers_calls import WIDTH

HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
AXES = {"axes_dims_rope": (8, 12, 12)}


@dataclass(frozen=True)
class Case:
    build: Callable
    arguments: Callable
    containers: tuple[str, ...]  # The names of the ModuleLists that hold blocks.
    context: str | None = None  # What the pipeline passes to `cache_context`.
    later_steps: Callable | None = None  # Gives the kwargs of later calls from the first call and its result.

    def make(self, depth=2, seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return randomize(self.build(depth).float().eval())

    def blocks(self, model):
        return [block for name in self.containers for block in model.get_submodule(name)]

    def call(self, model, size, tokens, batch=1):
        return self.arguments(model, calls.Inputs(model, size, tokens, batch))

    @torch.no_grad()
    def run(self, model, size, tokens, batch=1):
        def step(kwargs):
            with model.cache_context(self.context) if self.context else nullcontext():
                return model(*args, **kwargs)

        args, kwargs = self.call(model, size, tokens, batch)
        first = step(kwargs)
        later = self.later_steps(kwargs, first) if self.later_steps else []
        return tensors([first, *map(step, later)])


def tensors(output):
    """The tensors in a model's output, without those that a cache object holds."""
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, dict):
        output = list(output.values())
    return [tensor for item in output for tensor in tensors(item)] if isinstance(output, list | tuple) else []


@torch.no_grad()
def randomize(model):
    """Draws every parameter anew, so that no gate is shut and no norm or bias is the same in two blocks."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding):
                parameter.normal_()
            elif name == "weight" and parameter.ndim > 1:
                parameter.normal_(std=0.7 * parameter[0].numel() ** -0.5)
            elif name == "weight":  # A norm's gain starts at one, or at zero where the norm adds the one.
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            else:
                parameter.normal_(std=0.1 if name == "bias" else 0.3)
    return model


def flux(depth):
    config = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH, "guidance_embeds": True}
    return diffusers.FluxTransformer2DModel(
        num_layers=depth, num_single_layers=depth, **config | HEADS | AXES
    )


def flux2(depth, **changes):
    config = {"in_channels": WIDTH, "joint_attention_dim": WIDTH, "axes_dims_rope": (8, 8, 8, 8)} | HEADS
    return diffusers.Flux2Transformer2DModel(num_layers=depth, num_single_layers=depth, **config | changes)


def flux2_kv(depth):
    """`Flux2KleinKVPipeline` sets these processors when it is made."""
    model = flux2(depth, guidance_embeds=False)
    for block in model.transformer_blocks:
        block.attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    for block in model.single_transformer_blocks:
        block.attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())
    return model


def flux2_cached(first, result):
    kwargs = first | {"kv_cache": result[1], "kv_cache_mode": "cached", "timestep": first["timestep"] / 2}
    start = kwargs.pop("num_ref_tokens")
    return [kwargs | {name: first[name][:, start:].contiguous() for name in ("hidden_states", "img_ids")}]


WAN = {"text_dim": WIDTH, "freq_dim": 64, "ffn_dim": 128} | HEADS


def wan(depth):
    return diffusers.WanTransformer3DModel(num_layers=depth, **WAN)


def wan_vace(depth):
    return diffusers.WanVACETransformer3DModel(num_layers=depth, vace_layers=list(range(depth)), **WAN)


def qwen_image(depth):
    return diffusers.QwenImageTransformer2DModel(num_layers=depth, joint_attention_dim=WIDTH, **HEADS | AXES)


def qwen_image21(depth):
    return diffusers.QwenImage21Transformer2DModel(num_layers=depth, context_in_dim=WIDTH, **HEADS | AXES)


def qwen_image21_cached(first, result):
    return [first | {"kv_cache_mode": "cached", "timestep": first["timestep"] / 2}]


def z_image(depth):
    """The feed-forward width is 8/3 of `dim`, and 192 is the least that makes both multiples of 64."""
    config = {"dim": 192, "n_heads": 6, "n_kv_heads": 6, "cap_feat_dim": WIDTH, "axes_dims": [8, 12, 12]}
    return diffusers.ZImageTransformer2DModel(n_layers=depth, n_refiner_layers=depth, **config)


def ltx2(depth, **changes):
    stream = {"in_channels": WIDTH, "out_channels": WIDTH, "cross_attention_dim": WIDTH} | HEADS
    config = stream | {f"audio_{name}": value for name, value in stream.items()}
    config |= {"caption_channels": WIDTH, "rope_type": "split"}
    return diffusers.LTX2VideoTransformer3DModel(num_layers=depth, **config | changes)


def ltx2_guided(depth):
    flags = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
    return ltx2(depth, use_prompt_embeddings=False, **dict.fromkeys(flags, True))


def ltx2_guidance(first, result):
    """The pipeline's further calls for spatio-temporal guidance and for modality guidance."""
    return [first | {"spatio_temporal_guidance_blocks": [0]}, first | {"isolate_modalities": True}]


def minimax_h3(depth):
    config = dict.fromkeys(("hidden_size", "audio_in_channels", "text_dim", "freq_dim"), WIDTH) | HEADS
    config |= {"time_embed_hidden_dim": 64, "time_embed_dim": 64, "ffn_dim": 128, "in_channels": 16}
    return diffusers.MiniMaxH3Transformer3DModel(
        num_layers=depth, num_refiner_layers=depth, rope_freq_dim=4, **config
    )


def krea2(depth):
    config = dict.fromkeys(("num_layers", "num_layerwise_text_blocks", "num_refiner_text_blocks"), depth)
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_head_dim": 32}
    config |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 2, "text_hidden_dim": WIDTH}
    config |= {"intermediate_size": 128, "text_intermediate_size": 128, "num_text_layers": calls.TEXT_LAYERS}
    return diffusers.Krea2Transformer2DModel(**config | AXES)


def t5(depth):
    config = {"d_model": WIDTH, "d_kv": 32, "num_heads": 2, "d_ff": 128, "feed_forward_proj": "gated-gelu"}
    return transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=calls.VOCABULARY, num_layers=depth, **config)
    )


def qwen3(depth):
    config = {"hidden_size": WIDTH, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": depth}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": calls.VOCABULARY}
    return transformers.Qwen3Model(transformers.Qwen3Config(**config))


class PlainBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))

    def forward(self, x, mask):
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Plain(nn.Module):
    """A model of no library, with no attribute that says what its blocks are."""

    def __init__(self, depth):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.stack = nn.ModuleList(PlainBlock() for _ in range(depth))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, picture, prompt, mask):
        x = self.stem(torch.cat([picture, prompt], 1))
        mask = nn.functional.pad(mask, (picture.shape[1], 0), value=True)[:, None, None]
        for block in self.stack:
            x = block(x, mask)
        return self.head(x[:, : picture.shape[1]])


BLOCKS = ("transformer_blocks",)
FLUX_BLOCKS = (*BLOCKS, "single_transformer_blocks")
MODELS = {
    "flux": Case(flux, calls.flux, FLUX_BLOCKS, "cond"),
    "flux2": Case(flux2, calls.flux2, FLUX_BLOCKS),
    "flux2_kv": Case(flux2_kv, calls.flux2_kv, FLUX_BLOCKS, later_steps=flux2_cached),
    "wan": Case(wan, calls.wan, ("blocks",), "cond"),
    "wan_per_token": Case(wan, calls.wan_per_token, ("blocks",), "cond"),
    "wan_vace": Case(wan_vace, calls.wan_vace, ("vace_blocks", "blocks"), "cond"),
    "qwen_image": Case(qwen_image, calls.qwen_image, BLOCKS, "cond"),
    "qwen_image21": Case(qwen_image21, calls.qwen_image21, BLOCKS, "cond", qwen_image21_cached),
    "z_image": Case(z_image, calls.z_image, ("noise_refiner", "context_refiner", "layers")),
    "ltx2": Case(ltx2, calls.ltx2, BLOCKS, "cond_uncond"),
    "ltx2_guided": Case(ltx2_guided, calls.ltx2, BLOCKS, "cond_uncond", ltx2_guidance),
    "minimax_h3": Case(minimax_h3, calls.minimax_h3, ("token_refiner.refiner_blocks", *BLOCKS)),
    "krea2": Case(
        krea2, calls.krea2, ("text_fusion.layerwise_blocks", "text_fusion.refiner_blocks", *BLOCKS)
    ),
    "t5": Case(t5, calls.t5, ("encoder.block",)),
    "qwen3": Case(qwen3, calls.qwen3, ("layers",)),
    "plain": Case(Plain, calls.plain, ("stack",)),
}
