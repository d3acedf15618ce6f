"""Compiles a quantized model with torch_tensorrt.compile, and saves the result. It needs a GPU."""

import torch
import torch_tensorrt
from model import quantized

import trtquant


def compiled(model, x):
    return torch_tensorrt.compile(trtquant.prepare(model), arg_inputs=[x])


if __name__ == "__main__":
    model, (x,) = quantized()
    model, x = model.cuda(), x.cuda()
    fast = compiled(model, x)
    with torch.no_grad():
        print(f"The largest difference from eager is {(fast(x) - model(x)).abs().max():.4f}.")
    torch_tensorrt.save(fast, "model.ep", arg_inputs=[x])
