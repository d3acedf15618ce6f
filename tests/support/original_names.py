"""Today's diffusion models, tiny, and the names that their authors' single files have.

The names are written out here, and the tests hold them against diffusers' own loader.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import denoisers
import diffusers
import torch
import transformers_zoo as zoo
from torch import nn

HEAD = {"num_attention_heads": 1, "attention_head_dim": 128}


@dataclass(frozen=True)
class Case:
    build: Callable
    renames: dict
    """Patterns of diffusers' keys, in order. Keys that get the same name are joined by rows."""
    swapped: str = "^$"
    """The original keys whose halves are in the other order."""
    extras: dict = field(default_factory=dict)

    def make(self, **changes):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return zoo.randomize(self.build(**changes).eval())

    def original(self, state):
        parts = {}
        for key in sorted(state, key=_row_order):
            name = key
            for old, new in self.renames.items():
                name = re.sub(old, new, name)
            parts.setdefault(name, []).append(state[key].detach())
        joined = {name: torch.cat(found) for name, found in parts.items()}
        for name, x in joined.items():
            if re.search(self.swapped, name):
                joined[name] = torch.cat(x.chunk(2)[::-1])
            elif name.endswith(".mod.lin"):
                joined[name] = x.flatten()
        return joined


def _row_order(key):
    return next(
        (i for i, part in enumerate(("_k", "_v", "mlp.proj"), 1) if re.search(rf"{part}[._]", key)), 0
    )


def tiny(name, **config):
    return lambda **changes: getattr(diffusers, name)(**config | changes)


_AUDIO = {"audio_num_attention_heads": 1, "audio_cross_attention_dim": 64}
_ltx2 = tiny(
    "LTX2VideoTransformer3DModel",
    num_layers=1,
    cross_attention_dim=128,
    caption_channels=64,
    rope_type="split",
    **dict.fromkeys(("in_channels", "out_channels", "audio_in_channels", "audio_out_channels"), 64),
    **HEAD | _AUDIO,
)
_LTX23 = dict.fromkeys(
    ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"), True
) | {"use_prompt_embeddings": False}
_LTX25 = _LTX23 | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
_LTX_NAMES = {
    "proj_in": "patchify_proj",
    r"^(audio_)?time_embed": r"\1adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    r"av_cross_attn_(\w+_scale_shift)\.": r"av_ca_\1_adaln_single.",
    r"av_cross_attn_\w+_(\w2\w_gate)": r"av_ca_\1_adaln_single",
    r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
    r"norm_([qk])\.": r"\1_norm.",
}
_FLUX_NAMES = {
    "context_embedder": "txt_in",
    r"(time_guidance_embed\.)?timestep_embedder": "time_in",
    "time_guidance_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "single_transformer_blocks": "single_blocks",
    r"(modulation\S*)\.linear": r"\1.lin",
}
_FLUX3_NAMES = _FLUX_NAMES | {
    "target_time_in": "ref_time_in",
    "x_embedders": "emb_in",
    "^mode_blocks": "content_mode_blocks",
    "^proj_out": "final_layer.image.linear",
    "norm_out.linear": "final_layer.image.adaLN_modulation.1",
    "attn.to_out.0": "attn_out",
    r"attn.to_([qkv])": r"\1_proj",
    r"ff.linear_": "mlp_",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
}
_flux3 = tiny("Flux3Transformer2DModel", num_layers=1, num_single_layers=1, joint_attention_dim=64, **HEAD)
_qwen = tiny("QwenImageTransformer2DModel", num_layers=1, joint_attention_dim=64, **HEAD)
_z_image = tiny(
    "ZImageTransformer2DModel",
    dim=128,
    n_heads=1,
    n_kv_heads=1,
    n_layers=1,
    n_refiner_layers=1,
    cap_feat_dim=64,
)
_WAN = {"text_dim": 64, "ffn_dim": 128, "freq_dim": 64} | HEAD

CASES = {
    "h3": Case(
        tiny(
            "MiniMaxH3Transformer3DModel",
            **dict.fromkeys(
                ("hidden_size", "audio_in_channels", "text_dim", "freq_dim", "time_embed_dim"), 64
            ),
            time_embed_hidden_dim=128,
            ffn_dim=128,
            in_channels=16,
            num_layers=1,
            num_refiner_layers=1,
            **HEAD,
        ),
        {
            "(transformer|refiner)_blocks": "blocks",
            "time_embedder.linear_1": "time_embedder.proj_in",
            "time_embedder.linear_2": "time_embedder.proj_out",
            "^proj_in": "video_patch_proj",
            "^audio_proj_in": "audio_patch_proj",
            "context_embedder": "condition_proj",
            "norm_out.norm": "final_layer.norm",
            "norm_out.linear": "final_layer.adaln_proj.linear",
            "^proj_out": "final_layer.video_out",
            "^audio_proj_out": "final_layer.audio_out",
            r"norm_([qk])\.": r"\1_norm.",
            "to_out.0": "out_proj",
            "to_[qkv]": "qkv_proj",
            "ff.net.0.proj": "mlp.fc1",
            "ff.net.2": "mlp.fc2",
        },
        "fc1",
        {"rope.inv_freq": 1e4 ** -(torch.arange(16) / 16)},
    ),
    "ltx2": Case(_ltx2, _LTX_NAMES, extras={"video_embeddings_connector.ff.weight": torch.ones(64, 64)}),
    "ltx2.3": Case(lambda: _ltx2(**_LTX23), _LTX_NAMES),
    "ltx2.5": Case(lambda: _ltx2(**_LTX25), _LTX_NAMES),
    "qwen": Case(_qwen, {}),
    "qwen_edit": Case(lambda: _qwen(zero_cond_t=True), {}, extras={"__index_timestep_zero__": torch.ones(0)}),
    "qwen_layered": Case(lambda: _qwen(use_additional_t_cond=True, use_layer3d_rope=True), {}),
    "qwen2.1": Case(
        tiny("QwenImage21Transformer2DModel", num_layers=1, context_in_dim=64, mlp_ratio=2, **HEAD),
        {r"img_mlp\.(gate_layer|proj)": "img_mlp.gate_up"},
    ),
    "z_image": Case(
        _z_image,
        {r"all_(\w+)\.2-1": r"\1", r"norm_([qk])\.": r"\1_norm.", "to_out.0": "out", "to_[qkv]": "qkv"},
        extras={"norm_final.weight": torch.ones(128)},
    ),
    "z_image_authors": Case(_z_image, {}),
    "krea2": Case(
        tiny(
            "Krea2Transformer2DModel",
            **dict.fromkeys(("num_layers", "num_layerwise_text_blocks", "num_refiner_text_blocks"), 1),
            **dict.fromkeys(("intermediate_size", "timestep_embed_dim", "text_hidden_dim"), 64),
            num_attention_heads=2,
            num_key_value_heads=1,
            text_num_attention_heads=4,
            text_num_key_value_heads=2,
            text_intermediate_size=128,
            num_text_layers=16,
        ),
        {
            "img_in": "first",
            "time_embed.linear_1": "tmlp.0",
            "time_embed.linear_2": "tmlp.2",
            "time_mod_proj": "tproj.1",
            "txt_in.norm.weight": "txtmlp.0.scale",
            "txt_in.linear_1": "txtmlp.1",
            "txt_in.linear_2": "txtmlp.3",
            "text_fusion": "txtfusion",
            "transformer_blocks": "blocks",
            "final_layer.scale_shift_table": "last.modulation.lin",
            "final_layer.norm.weight": "last.norm.scale",
            "final_layer": "last",
            "scale_shift_table": "mod.lin",
            "to_out.0": "wo",
            "to_gate": "gate",
            "to_([qkv])": r"w\1",
            "norm_([qk]).weight": r"qknorm.\1norm.scale",
            r"\.ff\.": ".mlp.",
            "norm1.weight": "prenorm.scale",
            "norm2.weight": "postnorm.scale",
        },
    ),
    "flux2": Case(
        tiny(
            "Flux2Transformer2DModel",
            num_layers=1,
            num_single_layers=1,
            joint_attention_dim=64,
            mlp_ratio=1.5,
            **HEAD,
        ),
        _FLUX_NAMES
        | {
            "x_embedder": "img_in",
            "^proj_out": "final_layer.linear",
            "norm_out.linear": "final_layer.adaLN_modulation.1",
            "transformer_blocks": "double_blocks",
            "attn.to_qkv_mlp_proj": "linear1",
            r"(single_blocks\.\d+)\.attn\.to_out": r"\1.linear2",
            r"(single_blocks\.\d+)\.attn\.": r"\1.",
            r"attn\.add_[qkv]_proj": "txt_attn.qkv",
            r"attn\.to_add_out": "txt_attn.proj",
            r"attn\.norm_added": "txt_attn.norm",
            r"\.attn\.to_[qkv]": ".img_attn.qkv",
            r"\.attn\.to_out\.0": ".img_attn.proj",
            r"\.attn\.": ".img_attn.",
            "norm_q.weight": "norm.query_norm.scale",
            "norm_k.weight": "norm.key_norm.scale",
            r"ff\.": "img_mlp.",
            r"ff_context\.": "txt_mlp.",
            "linear_in": "0",
            "linear_out": "2",
        },
        "adaLN",
    ),
    "flux3": Case(_flux3, _FLUX3_NAMES, "adaLN", {"repa_projectors.0.weight": torch.ones(64, 64)}),
    "flux3_fused": Case(
        lambda: _flux3(flow_map=True), _FLUX3_NAMES | {"[qkv]_proj": "qkv", r"\.scale$": ".weight"}, "adaLN"
    ),
    "vace": Case(
        tiny("WanVACETransformer3DModel", num_layers=4, vace_layers=[0, 2], **_WAN),
        {r"(vace_blocks\.\d)\.proj_in": r"\1.before_proj", r"(vace_blocks\.\d)\.proj_out": r"\1.after_proj"}
        | denoisers.WAN_NAMES,
    ),
    "wan_first_last": Case(
        tiny(
            "WanTransformer3DModel",
            num_layers=1,
            image_dim=64,
            added_kv_proj_dim=128,
            pos_embed_seq_len=514,
            **_WAN,
        ),
        {
            r"\S+image_embedder.pos_embed": "img_emb.emb_pos",
            r"\S+image_embedder.norm1": "img_emb.proj.0",
            r"\S+image_embedder.ff.net.0.proj": "img_emb.proj.1",
            r"\S+image_embedder.ff.net.2": "img_emb.proj.3",
            r"\S+image_embedder.norm2": "img_emb.proj.4",
            "add_([kv])_proj": r"\1_img",
            "norm_added_k": "norm_k_img",
        }
        | denoisers.WAN_NAMES,
    ),
}
BEYOND_DIFFUSERS = {"ltx2.3", "ltx2.5", "flux3_fused", "wan_first_last"}
"""diffusers' loader leaves out some of these files' tensors."""


def pruned_h3(model, rows=65, width=8):
    """Returns a pruned file's tensors, and changes the model to compute the same at the table's own times.

    A pruned file has the activated time embedding in a basis of `width` vectors. Here that basis is the first
    channels, and the model's modulations are made to read no others.
    """
    with torch.no_grad():
        times = model.time_embedder(model.time_proj(torch.linspace(0, 1, rows)))
        for layer in (model.norm_out, *(block.adaln_proj for block in model.transformer_blocks)):
            layer.linear.weight[:, width:] = 0
    state = CASES["h3"].original(model.state_dict())
    state = {key: x for key, x in state.items() if not key.startswith("time_embedder")}
    state |= {
        key: x[:, :width].clone() for key, x in state.items() if key.endswith("adaln_proj.linear.weight")
    }
    return state | {"adaln_t_table": nn.functional.silu(times)[:, :width].clone()}
