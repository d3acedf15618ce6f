"""The kernels that TensorRT's builder lists in its log."""

import re

import pytest

from trtquant.backend import builder_log


@pytest.fixture
def kernels(monkeypatch):
    """The builder's line for each."""
    lines, parse = [], builder_log._kernel
    monkeypatch.setattr(builder_log, "_kernel", lambda line: lines.append(line) or parse(line))
    return lines


def operands(kernel):
    return re.findall(r"Datatype: (\w+)", kernel.partition("Outputs:")[0])


def attention_kernels(kernels):
    return [operands(kernel) for kernel in kernels if kernel.startswith("_gemm_mha")]
