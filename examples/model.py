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
