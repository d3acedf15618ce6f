"""``check`` on a model from ``compile_blocks``. Most tests share the plans of one small kind of block."""

import copy
import dataclasses
import json
import weakref

import pytest
import torch
from models import eager, quantize, tiny_llama
from torch import nn
from zoo import ZOO

import trtquant
from trtquant.accuracy.block_checks import BlockChecks
from trtquant.blocks.model import BlockModel
from trtquant.core.errors import BuildError, InputError
from trtquant.testing import assert_matches_eager

pytestmark = pytest.mark.slow

WIDTH = 64
X = torch.randn(2, 12, WIDTH, generator=torch.Generator().manual_seed(0))
FORMATS = {"fp8": "ModelOpt FP8", "int8": "ModelOpt INT8", "nvfp4": "ModelOpt NVFP4", "nf4": "bitsandbytes NF4"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def branch(self, x):
        return self.down(nn.functional.gelu(self.up(self.norm(x))))

    def forward(self, x):
        return x + self.branch(x)


class Stack(nn.Module):
    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.stack = nn.ModuleList(block() for _ in range(depth))

    def forward(self, x, *rest):
        for block in self.stack:
            x = block(x, *rest)
        return x


def made(format=None, dtype=torch.float32, x=X):
    model = Stack().to(dtype).eval()
    return model if format is None else ZOO[FORMATS[format]].quantize(model, x.to(dtype))


def compiled(model, **options):
    return trtquant.compile_blocks(model, target="sm120", simulate=True, self_check=False, **options)


def failed(rows):
    return sorted(row.name for row in rows if not row.passed)


def scaled(layer, size, factor):
    """Changes the float32 buffer of this size in a layer of `fast`, and not the source's."""
    holder = layer.packed_weight
    name = [name for name, x in holder.named_buffers() if x.numel() == size][-1]
    old = holder.get_buffer(name)
    setattr(holder, name, (old.view(torch.float32) * factor).view(old.dtype))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        (None, torch.float32),
        (None, torch.bfloat16),
        ("fp8", torch.float32),
        ("fp8", torch.float16),
        ("int8", torch.float32),
        ("int8", torch.bfloat16),
        ("nvfp4", torch.float32),
        ("nvfp4", torch.bfloat16),
        ("nf4", torch.float32),
        ("nf4", torch.float16),
    ],
)
def test_a_right_model_passes_and_swapped_blocks_are_named(format, dtype):
    fast, x = compiled(made(format, dtype)), X.to(dtype)
    result = assert_matches_eager(fast, (x,))
    assert (result.ran_on, result.reference, result.model) == ("simulator", "eager", "Stack")
    assert sorted(row.name for row in result.blocks) == ["stack.0", "stack.1", "stack.2"]
    assert len(result.layers) == (6 if format else 0)
    assert [plan.blocks for plan in result.plans] == [("stack.0", "stack.1", "stack.2")]

    first, last = fast.stack[0], fast.stack[2]
    first.down, last.down = last.down, first.down
    result = trtquant.check(fast, (x,), reference="eager")
    assert failed(result.blocks) == ["stack.0", "stack.2"]
    assert result.failures[0].startswith("Block stack.0 (usual, result): relative_l2 is")
