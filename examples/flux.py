"""A FLUX pipeline with its FP8 transformer in TensorRT. The weights are small and random.

For a real model: trtquant build flux1-dev-nf4.safetensors --height 512..1024 --width 512..1024 -o engine
"""

import modelopt.torch.quantization as mtq
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

import trtquant

torch.manual_seed(0)
sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "guidance_embeds": True}
transformer = FluxTransformer2DModel(**sizes, joint_attention_dim=64, pooled_projection_dim=64).eval()
blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
vae = AutoencoderKL(**blocks, block_out_channels=[32] * 4, latent_channels=16, shift_factor=0.1).eval()
pipe = FluxPipeline(FlowMatchEulerDiscreteScheduler(), vae, None, None, None, None, transformer)
prompt = {"prompt_embeds": torch.randn(1, 12, 64), "pooled_prompt_embeds": torch.randn(1, 64)}


def draw():
    options = {"num_inference_steps": 3, "generator": torch.manual_seed(1), "output_type": "pt"}
    return pipe(**prompt, height=64, width=96, **options).images


mtq.quantize(transformer, mtq.FP8_DEFAULT_CFG, lambda model: draw())
eager = draw()

lowered = trtquant.lower(transformer, height=(32, 128), width=(32, 128), tokens=(1, 64), target="sm120")
engine = lowered.build()
pipe.transformer = lowered.as_module()  # On a GPU: engine.as_module()
ours = draw()
print(engine.report, f"\n\nThe image differs from eager's by at most {(ours - eager).abs().max():.4f}.")
