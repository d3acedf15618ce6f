"""A fixture that spares the tests of pretrained models PyTorch's slow 16-bit matmul on older CPUs."""

import functools

import pytest
import torch

aten = torch.ops.aten


def in_float32(op, *tensors, **scalars):
    dtype = tensors[-1].dtype
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    return op(*(x.to(wide) for x in tensors), **scalars, out=torch.empty(0, dtype=wide)).to(dtype)


@pytest.fixture
def fast_matmul():
    """Sums in float32 and rounds once, as PyTorch's own kernels do. Traced graphs do not change.

    On a CPU without 16-bit instructions, PyTorch's own kernels take several times as long.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("mm", "addmm"):
            library.impl(name, functools.partial(in_float32, getattr(aten, name).out), "CPU")
        yield
