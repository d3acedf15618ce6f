"""A plain model whose blocks run under a ``Placement``, for the tests of offloading on any device."""

import copy
import threading
from contextlib import contextmanager

import torch
from torch import nn

from trtquant.blocks.placement import Placement

CPU = torch.device("cpu")
WIDTH = 16
BLOCK = 1024 + 256
"""What travels for a block: its weight and its codes."""
STATE = 2 * 256
"""What stays for a block: its scale and its shift."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)
        self.register_buffer("codes", torch.randint(-8, 8, (WIDTH, WIDTH), dtype=torch.int8).t())
        self.register_buffer("scale", torch.rand(WIDTH + 1)[1:] / 20)
        self.shift, self.mask = torch.randn(WIDTH), None

    def tensors(self):
        return self.linear.weight, self.codes, self.scale, self.shift

    def forward(self, x):
        return computed(x, *self.tensors())


def computed(x, weight, codes, scale, shift):
    return torch.tanh(x @ weight.t() + x @ codes.to(x.dtype) * scale + shift.to(x.dtype))


def budget(count, resident):
    """With this, ``resident`` of ``count`` blocks stay."""
    return count * STATE + (resident + 2) * BLOCK


def tensors(module):
    tables = (table for m in module.modules() for table in (m._parameters, m._buffers, vars(m)))
    return [x for table in tables for x in table.values() if isinstance(x, torch.Tensor)]


def threads():
    return {thread for thread in threading.enumerate() if thread.name == "trtquant offload"}


def sharing_storage(source):
    """A copy as ``prepare`` makes it: new modules and parameters, and the same memory."""
    new = {id(x): nn.Parameter(x.detach(), False) if type(x) is nn.Parameter else x for x in tensors(source)}
    return copy.deepcopy(source, new)


class Offloaded:
    """``source`` is never placed, and gives the expected values."""

    def __init__(self, source, offload, device=CPU):
        self.source = nn.ModuleList(Block() for _ in range(source)) if isinstance(source, int) else source
        self.blocks, self.device = sharing_storage(self.source), device
        self.placement = Placement({str(i): block for i, block in enumerate(self.blocks)}, offload)
        self.x = torch.randn(3, WIDTH)

    @contextmanager
    def entered(self, i):
        self.placement.enter(str(i), self.device)
        try:
            yield self.blocks[i]
        finally:
            self.placement.leave(str(i))

    def run(self, order=None):
        x = self.x.to(self.device)
        for i in range(len(self.blocks)) if order is None else order:
            with self.entered(i) as block:
                x = block(x)
        return x.cpu()

    def expected(self, order=None, source=None):
        x, source = self.x, self.source if source is None else source
        with torch.no_grad():
            for i in range(len(source)) if order is None else order:
                x = source[i](x)
        return x

    def check(self, order=None, source=None):
        assert torch.allclose(self.run(order), self.expected(order, source), rtol=0, atol=1e-5)

    def streamed(self):
        """The blocks that hold the source's memory, once the others have been copied."""
        pairs = enumerate(zip(self.blocks, self.source, strict=True))
        return [i for i, (ours, theirs) in pairs if ours.codes is theirs.codes]
