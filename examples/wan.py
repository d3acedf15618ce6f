"""A Wan pipeline with its INT8 transformer in TensorRT. The weights are small and random.

For a real model: trtquant build wan_fp8.safetensors --height 480 --width 832 --frames 1..81 -o engine
"""

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from optimum import quanto

import trtquant

torch.manual_seed(0)
transformer = WanTransformer3DModel(num_layers=1, num_attention_heads=1, text_dim=64, ffn_dim=128).eval()
vae = AutoencoderKLWan(base_dim=4, num_res_blocks=1).eval()
scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
pipe = WanPipeline(tokenizer=None, text_encoder=None, vae=vae, scheduler=scheduler, transformer=transformer)
prompt = {"prompt_embeds": torch.randn(1, 12, 64), "negative_prompt_embeds": torch.randn(1, 5, 64)}


def make_video():
    options = {"num_inference_steps": 3, "generator": torch.manual_seed(1), "output_type": "pt"}
    return pipe(**prompt, height=32, width=48, num_frames=9, **options).frames


quanto.quantize(transformer, weights="qint8")
quanto.freeze(transformer)
eager = make_video()

lowered = trtquant.lower(transformer, height=(32, 64), width=(32, 64), frames=(1, 17), target="sm120")
engine = lowered.build()
pipe.transformer = lowered.as_module()  # On a GPU: engine.as_module()
ours = make_video()
print(engine.report, f"\n\nThe video differs from eager's by at most {(ours - eager).abs().max():.4f}.")
