"""A function under test, behind a quantized layer that takes no part in it."""

import torch
from op_sweep import quantized_layer
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import trtquant

PROBE = torch.ones(1, 16)
LENGTH = Dim("length", min=2, max=40)


class Beside(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.layer, self.function = quantized_layer(), function
        for name, member in members.items():
            self.register_buffer(name, member)
        self.takes_self = bool(members)

    def forward(self, probe, inputs):
        return self.layer(probe), self.function(*[self][: self.takes_self], *inputs)


def lowered(function, *inputs, dynamic=None, **buffers):
    """``dynamic`` has each input's dynamic axes."""
    shapes = dynamic and (None, tuple(dynamic))
    return trtquant.lower(Beside(function, **buffers), (PROBE, inputs), dynamic_shapes=shapes, target="sm120")


def assert_same(ours, theirs, **limits):
    for got, expected in zip(pytree.tree_leaves(ours), pytree.tree_leaves(theirs), strict=True):
        is_wide = expected.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
        torch.testing.assert_close(
            got, expected, **limits or ({"rtol": 1e-4, "atol": 2e-5} if is_wide else {})
        )


@torch.no_grad()
def check(function, *calls, dynamic=None, build=True, limits=None, **buffers):
    """Lowers with the first call, compares every call with eager, and builds, which also checks itself."""
    network = lowered(function, *calls[0], dynamic=dynamic, **buffers)
    for inputs in calls:
        expected = Beside(function, **buffers)(PROBE, inputs)[1]
        assert_same(network.simulate(PROBE, inputs)[1], expected, **limits or {})
    return network.build() if build else network


def rotated(x, turns):
    pairs = torch.view_as_complex(x.to(turns.real.dtype).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


def turns_for(length, dtype=torch.float32):
    angles = torch.outer(torch.arange(length, dtype=dtype), 100 ** -torch.linspace(0, 1, 4, dtype=dtype))
    return torch.polar(torch.ones_like(angles), angles)
