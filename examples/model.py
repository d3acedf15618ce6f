"""Small models for the manual's examples. On the command line, write examples/model.py:quantized."""

import modelopt.torch.quantization as mtq
import torch
from torch import nn


def unquantized():
    """A float16 MLP and its example inputs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).half().eval()
    return model, (torch.randn(8, 256).half(),)


def quantized():
    """The same MLP, quantized to FP8 by ModelOpt."""
    model, inputs = unquantized()
    return mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda model: model(*inputs)), inputs


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def transformer():
    """Four transformer blocks in bfloat16, quantized to FP8 by ModelOpt, and their example inputs."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(128) for _ in range(4))).bfloat16().eval()
    inputs = (torch.randn(1, 16, 128).bfloat16(),)
    return mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda model: model(*inputs)), inputs
