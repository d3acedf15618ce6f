"""The calls that diffusers' pipelines make to their transformers and text encoders, with seeded inputs.

Each public function takes `(model, inputs)` and returns the `(args, kwargs)` of one call.
"""

import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

WIDTH = 64
VOCABULARY = 128
TEXT_LAYERS = 3  # Krea 2 reads this many of its text encoder's hidden states.
GRIDS = ((4, 6), (6, 10))  # In tokens. They differ even after Z-Image pads them to a multiple of 32.
FRAMES = 2
REFERENCE_TOKENS = 8


class Inputs:
    """The sizes of one call, and random tensors whose values depend only on those sizes."""

    def __init__(self, model, size, tokens, batch):
        self.height, self.width = GRIDS[size]
        self.area = self.height * self.width
        self.tokens, self.batch = tokens, batch
        self.audio = 7 + 4 * size
        self.lengths = [1 + (tokens - 2 - row * max(1, tokens // 3)) % (tokens - 1) for row in range(batch)]
        self.generator = torch.Generator().manual_seed(size + 2 * tokens + 2000 * batch)
        # Norms and tables may stay in float32 in a 16-bit model, and packed layers may hold FP8.
        floats = {tensor.dtype for tensor in model.parameters()}
        others = (torch.bfloat16, torch.float16, torch.float64)
        self.dtype = next((dtype for dtype in others if dtype in floats), torch.float32)

    def random(self, *shape):
        return torch.randn(self.batch, *shape, generator=self.generator).to(self.dtype)

    def picture(self):
        return self.random(self.area, WIDTH)

    def video(self, channels):
        return self.random(channels, FRAMES, 2 * self.height, 2 * self.width)

    def prompt(self):
        return self.random(self.tokens, WIDTH)

    def mask(self):
        return (torch.arange(self.tokens) < torch.tensor(self.lengths)[:, None]).long()

    def token_ids(self):
        return torch.randint(1, VOCABULARY, (self.batch, self.tokens), generator=self.generator) * self.mask()

    def each(self, value, dtype=None):
        """One value for the whole batch, with the stride of zero that the pipelines' `expand` gives it."""
        return torch.tensor(value, dtype=dtype or self.dtype).expand(self.batch)

    def positions(self):
        return positions(1, self.height, self.width)


def positions(*counts):
    return torch.cartesian_prod(*map(torch.arange, counts))


def flux(model, x):
    return (), {
        "hidden_states": x.picture(),
        "timestep": x.each(750.0) / 1000,
        "guidance": x.each(3.5, torch.float32),
        "pooled_projections": x.random(WIDTH),
        "encoder_hidden_states": x.prompt(),
        "txt_ids": torch.zeros(x.tokens, 3, dtype=x.dtype),
        "img_ids": x.positions().to(x.dtype),
        "joint_attention_kwargs": {},
        "return_dict": False,
    }


def flux2(model, x):
    return (), {
        "hidden_states": x.picture(),
        "timestep": x.each(750.0) / 1000,
        "guidance": x.each(4.0, torch.float32) if model.config.guidance_embeds else None,
        "encoder_hidden_states": x.prompt(),
        "txt_ids": positions(1, 1, 1, x.tokens).repeat(x.batch, 1, 1),
        "img_ids": positions(1, x.height, x.width, 1).expand(x.batch, -1, -1),
        "joint_attention_kwargs": None,
        "return_dict": False,
    }


def flux2_kv(model, x):
    """The first step of `Flux2KleinKVPipeline`, where a reference picture comes before the latents."""
    _, kwargs = flux2(model, x)
    ids = positions(1, 2, REFERENCE_TOKENS // 2, 1) + torch.tensor([10, 0, 0, 0])
    return (), kwargs | {
        "hidden_states": torch.cat([x.random(REFERENCE_TOKENS, WIDTH), kwargs["hidden_states"]], 1),
        "img_ids": torch.cat([ids.repeat(x.batch, 1, 1), kwargs["img_ids"]], 1),
        "kv_cache_mode": "extract",
        "num_ref_tokens": REFERENCE_TOKENS,
    }


def wan(model, x):
    return (), {
        "hidden_states": x.video(16),
        "timestep": x.each(750, torch.int64),
        "encoder_hidden_states": x.prompt() * x.mask()[..., None],
        "attention_kwargs": None,
        "return_dict": False,
    }


def wan_per_token(model, x):
    """Wan 2.2 TI2V has a timestep for each token, which is zero in the frame that is given."""
    timestep = (torch.arange(FRAMES * x.area) >= x.area) * 750.0
    return (), wan(model, x)[1] | {"timestep": timestep.expand(x.batch, -1)}


def wan_vace(model, x):
    scales = torch.linspace(1.0, 0.5, len(model.config.vace_layers)).to(x.dtype)
    return (), wan(model, x)[1] | {
        "control_hidden_states": x.video(96),
        "control_hidden_states_scale": scales,
    }


def qwen_image(model, x):
    return (), {
        "hidden_states": x.picture(),
        "timestep": x.each(750.0) / 1000,
        "guidance": None,
        "encoder_hidden_states_mask": x.mask(),
        "encoder_hidden_states": x.prompt() * x.mask()[..., None],
        "img_shapes": [[(1, x.height, x.width)]] * x.batch,
        "attention_kwargs": {},
        "return_dict": False,
    }


def qwen_image21(model, x):
    _, kwargs = qwen_image(model, x)
    del kwargs["guidance"]
    return (), kwargs | {
        "img_mask": (torch.arange(x.tokens + x.area // 4) >= x.tokens).repeat(x.batch, 1),
        "kv_cache": QwenImage21KVCache(len(model.transformer_blocks)),
        "kv_cache_mode": "extract",
    }


def z_image(model, x):
    """The pipeline drops the padding, and passes a list of prompts of different lengths."""
    latents = list(x.random(16, 1, 2 * x.height, 2 * x.width).unbind())
    prompts = [row[:length] for row, length in zip(x.prompt(), x.lengths, strict=True)]
    timestep = (1000 - x.each(750.0, torch.float32)) / 1000
    return (latents, timestep, prompts), {"joint_attention_kwargs": None, "return_dict": False}


def ltx2(model, x):
    timestep, mask, cpu = x.each(750.0, torch.float32), x.mask(), torch.device("cpu")
    return (), {
        "hidden_states": x.random(FRAMES * x.area, WIDTH),
        "audio_hidden_states": x.random(x.audio, WIDTH),
        "encoder_hidden_states": x.prompt(),
        "audio_encoder_hidden_states": x.prompt(),
        "timestep": timestep,
        "sigma": timestep,
        "encoder_attention_mask": mask,
        "audio_encoder_attention_mask": mask,
        "num_frames": FRAMES,
        "height": x.height,
        "width": x.width,
        "fps": 24.0,
        "audio_num_frames": x.audio,
        "video_coords": model.rope.prepare_video_coords(x.batch, FRAMES, x.height, x.width, cpu, fps=24.0),
        "audio_coords": model.audio_rope.prepare_audio_coords(x.batch, x.audio, cpu),
        "isolate_modalities": False,
        "spatio_temporal_guidance_blocks": None,
        "perturbation_mask": None,
        "use_cross_timestep": True,
        "attention_kwargs": None,
        "return_dict": False,
    }


def minimax_h3(model, x):
    """One packed sequence of text, stereo audio and video. The pipeline keeps its latents in float32."""
    position_ids, tags, video, audio, text, *_ = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        text_token_tags=torch.ones(x.tokens, dtype=torch.long),
        num_latent_frames=FRAMES,
        latent_height=2 * x.height,
        latent_width=2 * x.width,
        num_audio_latents=x.audio,
        patch_size=model.config.patch_size,
        audio_channels=2,
        audio_tag=2,
        video_tag=0,
    )
    timestep, indices = torch.full((len(tags),), 0.25).index_fill(0, audio, 0.5).unique(return_inverse=True)
    return (), {
        "hidden_states": x.random(len(video), WIDTH).float(),
        "audio_hidden_states": x.random(len(audio), WIDTH).float(),
        "encoder_hidden_states": x.prompt(),
        "timestep": timestep,
        "timestep_indices": indices,
        "token_tags": tags,
        "position_ids": position_ids,
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
        "attention_kwargs": None,
        "return_dict": False,
    }


def krea2(model, x):
    return (), {
        "hidden_states": x.picture(),
        "encoder_hidden_states": x.random(x.tokens, TEXT_LAYERS, WIDTH),
        "timestep": x.each(0.75),
        "position_ids": torch.cat([torch.zeros(x.tokens, 3), x.positions().float()]),
        "encoder_attention_mask": x.mask().bool(),
        "attention_kwargs": None,
        "return_dict": False,
    }


def t5(model, x):
    return (x.token_ids(),), {"attention_mask": x.mask(), "output_hidden_states": True}


def qwen3(model, x):
    """Z-Image's call, which leaves `use_cache` on."""
    return (), {"input_ids": x.token_ids(), "attention_mask": x.mask().bool(), "output_hidden_states": True}


def plain(model, x):
    return (x.picture(), x.prompt(), x.mask().bool()), {}
