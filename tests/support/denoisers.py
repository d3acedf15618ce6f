"""diffusers' real classes, small and with random weights."""

import re

import diffusers
import torch

from trtquant.recipes.quantize import Quantization

UNET = {
    "block_out_channels": (32, 64),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 64,
    "attention_head_dim": 8,
    "sample_size": 8,
}
XL = {
    "use_linear_projection": True,
    "attention_head_dim": 1,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 64 + 6 * 256,
}


def flux(**changes):
    config = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "guidance_embeds": True}
    config |= {"in_channels": 64, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    return diffusers.FluxTransformer2DModel(**config | changes).eval()


def wan(**changes):
    config = {"num_layers": 1, "num_attention_heads": 1, "text_dim": 64, "ffn_dim": 128, "freq_dim": 64}
    return diffusers.WanTransformer3DModel(**config | changes).eval()


def unet(**changes):
    return diffusers.UNet2DConditionModel(**UNET | changes).eval()


MODELS = {"flux": flux, "wan": wan, "unet": unet, "sdxl": lambda: unet(**XL)}
SIZES = {"height": (32, 64, 128), "width": (32, 96, 128), "tokens": (1, 8, 16)}


def sizes(name):
    return SIZES | ({"frames": (1, 5, 9)} if name == "wan" else {})


def quantized(model, recipe):
    return Quantization(recipe).apply(model)


def flux_in_original_names(state):
    """The reverse of diffusers' mapping, written out, since that takes only the full width."""
    state, original = dict(state), {}
    layers = {"img_in": ["x_embedder"], "txt_in": ["context_embedder"], "final_layer.linear": ["proj_out"]}
    for theirs, ours in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance")):
        for side, number in (("in", 1), ("out", 2)):
            layers[f"{theirs}_in.{side}_layer"] = [f"time_text_embed.{ours}_embedder.linear_{number}"]
    for theirs, ours in {
        "img_mod.lin": "norm1.linear",
        "txt_mod.lin": "norm1_context.linear",
        "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
        "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
        "img_attn.proj": "attn.to_out.0",
        "txt_attn.proj": "attn.to_add_out",
        "img_mlp.0": "ff.net.0.proj",
        "img_mlp.2": "ff.net.2",
        "txt_mlp.0": "ff_context.net.0.proj",
        "txt_mlp.2": "ff_context.net.2",
    }.items():
        layers[f"double_blocks.0.{theirs}"] = [f"transformer_blocks.0.{part}" for part in ours.split()]
    single = {"modulation.lin": "norm.linear", "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp"}
    for theirs, ours in (single | {"linear2": "proj_out"}).items():
        layers[f"single_blocks.0.{theirs}"] = [f"single_transformer_blocks.0.{part}" for part in ours.split()]
    for kind in ("weight", "bias"):
        original |= {f"{name}.{kind}": [f"{p}.{kind}" for p in parts] for name, parts in layers.items()}
    for role in ("query", "key"):
        for theirs, ours in (
            ("double_blocks.0.img_attn", "transformer_blocks.0.attn.norm"),
            ("double_blocks.0.txt_attn", "transformer_blocks.0.attn.norm_added"),
            ("single_blocks.0", "single_transformer_blocks.0.attn.norm"),
        ):
            original[f"{theirs}.norm.{role}_norm.scale"] = [f"{ours}_{role[0]}.weight"]
    original = {key: torch.cat([state.pop(part) for part in parts]) for key, parts in original.items()}
    for kind in ("weight", "bias"):
        scale, shift = state.pop(f"norm_out.linear.{kind}").chunk(2)
        original[f"final_layer.adaLN_modulation.1.{kind}"] = torch.cat([shift, scale])
    assert not state
    return original


WAN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "net.0.proj": "0",
    "net.2": "2",
    "norm2": "norm3",
}


def wan_in_original_names(state):
    return _renamed(state, WAN_NAMES)


def unet_in_original_names(state):
    """For ``unet()``: two levels of one layer, with attention in the second."""
    steps = {
        r"(resnets\.\d\.)norm1": r"\1in_layers.0",
        r"(resnets\.\d\.)conv1": r"\1in_layers.2",
        r"(resnets\.\d\.)norm2": r"\1out_layers.0",
        r"(resnets\.\d\.)conv2": r"\1out_layers.3",
        "time_emb_proj": "emb_layers.1",
        "conv_shortcut": "skip_connection",
        "time_embedding.linear_1": "time_embed.0",
        "time_embedding.linear_2": "time_embed.2",
        "add_embedding.linear_1": "label_emb.0.0",
        "add_embedding.linear_2": "label_emb.0.2",
        "conv_in": "input_blocks.0.0",
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
        "down_blocks.0.resnets.0": "input_blocks.1.0",
        "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
        "down_blocks.1.resnets.0": "input_blocks.3.0",
        "down_blocks.1.attentions.0": "input_blocks.3.1",
        "mid_block.resnets.0": "middle_block.0",
        "mid_block.attentions.0": "middle_block.1",
        "mid_block.resnets.1": "middle_block.2",
        r"up_blocks.0.resnets.(\d)": r"output_blocks.\1.0",
        r"up_blocks.0.attentions.(\d)": r"output_blocks.\1.1",
        "up_blocks.0.upsamplers.0": "output_blocks.1.2",
        "up_blocks.1.resnets.0": "output_blocks.2.0",
        "up_blocks.1.resnets.1": "output_blocks.3.0",
    }
    return _renamed(state, steps)


def _renamed(state, steps):
    for old, new in steps.items():
        state = {re.sub(old, new, key): value for key, value in state.items()}
    return state


ORIGINAL = {
    "flux": flux_in_original_names,
    "wan": wan_in_original_names,
    "unet": unet_in_original_names,
    "sdxl": unet_in_original_names,
}
