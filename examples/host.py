"""How a host with its own model class and its own offloading, as Wan2GP has, runs its blocks on TensorRT.

The weights are small and random. On a GPU, leave out target= and simulate=, and use the device "cuda".
"""

import accelerate
import bitsandbytes as bnb
import torch
from optimum import quanto
from torch import nn

import trtquant


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(2, width) / width**0.5)
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x, *, time):
        shift, scale = self.modulation + time
        return x + self.down(nn.functional.gelu(self.up(self.norm(x) * (1 + scale) + shift)))


class HostModel(nn.Module):
    """It derives from no library's class. Only its blocks are traced, so the rest may be any Python."""

    def __init__(self, width=64):
        super().__init__()
        self.time = nn.Linear(1, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x, step, callback=None):
        time = self.time(x.new_full((1,), step / 1000))
        for number, block in enumerate(self.blocks):
            x = block(x, time=time)
            if callback is not None:
                callback(number)
        return x


def with_quanto(model):
    quanto.quantize(model.blocks, weights="qint8")
    quanto.freeze(model)
    return model


def with_nf4(model):
    for block in model.blocks:
        for name in ("up", "down"):
            dense = getattr(block, name)
            layer = bnb.nn.LinearNF4(dense.in_features, dense.out_features)
            layer.load_state_dict(dense.state_dict())
            layer.support_avx512bf16_for_cpu = False  # Such a CPU would round the eager result to bfloat16.
            setattr(block, name, layer.to("cpu"))
    return model


torch.manual_seed(0)
latents, results = torch.randn(1, 24, 64), {}
for quantized in (with_quanto, with_nf4):
    model = quantized(HostModel()).eval()
    fast = trtquant.compile_blocks(model, blocks=Block, target="sm120", simulate=True)

    # The host's offloader comes second, and gets the result. So does mmgp's offload.profile.
    accelerate.cpu_offload(fast, torch.device("cpu"), offload_buffers=True)

    with torch.no_grad():
        ours, eager = results[quantized.__name__] = fast(latents, 500), model(latents, 500)
    print(trtquant.inspect(fast), f"\n\nIt differs from eager by at most {(ours - eager).abs().max():.1e}.\n")
