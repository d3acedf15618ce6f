"""An SDXL pipeline with its INT8 UNet in TensorRT. The weights are small and random.

For a real model: trtquant build path/to/sdxl --quantize fp8 --height 768..1344 --width 768..1344 -o engine
"""

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
from optimum import quanto

import trtquant

torch.manual_seed(0)
unet = UNet2DConditionModel(
    block_out_channels=(32, 64),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    cross_attention_dim=64,
    addition_embed_type="text_time",
    addition_time_embed_dim=8,
    projection_class_embeddings_input_dim=32 + 6 * 8,
).eval()
blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
vae = AutoencoderKL(**blocks, block_out_channels=[32] * 4).eval()
pipe = StableDiffusionXLPipeline(vae, None, None, None, None, unet, EulerDiscreteScheduler(steps_offset=1))
prompt = {"prompt_embeds": torch.randn(1, 77, 64), "pooled_prompt_embeds": torch.randn(1, 32)}


def draw():
    options = {"num_inference_steps": 3, "generator": torch.manual_seed(1), "output_type": "pt"}
    return pipe(**prompt, height=64, width=96, **options).images


quanto.quantize(unet, weights="qint8")
quanto.freeze(unet)
eager = draw()

lowered = trtquant.lower(unet, height=(32, 128), width=(32, 128), target="sm120")
engine = lowered.build()
pipe.unet = lowered.as_module()  # On a GPU: engine.as_module()
ours = draw()
print(engine.report, f"\n\nThe image differs from eager's by at most {(ours - eager).abs().max():.4f}.")
