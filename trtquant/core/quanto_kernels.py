"""Keeps optimum-quanto from compiling its kernels, which takes nvcc on a GPU and a C++ compiler on a CPU."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch


@contextmanager
def without_compiling() -> Iterator[None]:
    """Inside the block, quanto unpacks with PyTorch's ops, and gives new weights no AWQ or Marlin layout.

    quanto must have been imported.
    """
    extensions = sys.modules["optimum.quanto.library.extensions.extension"]
    portable = torch.library.get_kernel("quanto::unpack", "Meta")
    accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
    with patch.object(extensions, "_extensions", {}), torch.library._scoped_library("quanto", "IMPL") as ops:
        for key in {"CPU", torch._C._dispatch_key_for_device(accelerator.type)}:
            ops.impl("unpack", portable.call_boxed, key, with_keyset=True, allow_override=True)
        yield
