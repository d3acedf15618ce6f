"""Models of a few very small blocks, whose plans build in about a second."""

import torch
from torch import nn

import trtquant

WIDTH = 64


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def branch(self, x):
        return self.down(self.up(x).relu())

    def forward(self, x):
        return x + self.branch(x)


class Stack(nn.Module):
    """It passes its further arguments to each block."""

    def __init__(self, *blocks):
        super().__init__()
        self.layers = nn.ModuleList(blocks)
        self.eval()

    def forward(self, x, *args, **kwargs):
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x


def stack(kind=Block, depth=2):
    return Stack(*(kind() for _ in range(depth)))


def tokens(count=5, batch=1):
    return torch.randn(batch, count, WIDTH)


def simulated(model, *args, **options):
    return trtquant.compile_blocks(model, *args, target="sm120", simulate=True, **options)


def plans(fast):
    return trtquant.inspect(fast).plans


@torch.no_grad()
def assert_same(fast, model, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), model(*args, **kwargs), rtol=1e-4, atol=1e-5)
