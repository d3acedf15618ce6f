"""Converters for PyTorch's own ops, in the simple forms that the rules in ``passes/rules/`` emit.

Each such call is one TensorRT layer, and these converters accept only nodes that a rule made. A converter
takes a ``Net`` and then the op's arguments. The other calls that rules emit, such as ``matmul``,
``convolution``, ``permute`` and the activation functions, go to Torch-TensorRT's own converters.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from trtquant.backend.torch_trt import claim
from trtquant.converters.aten import arithmetic, attention, movement
from trtquant.converters.net import Net

LAYER = "trtquant_layer"
"""The key in a node's metadata that marks it as made by a rule."""


def register() -> None:
    for op, convert in (arithmetic.CONVERTERS | attention.CONVERTERS | movement.CONVERTERS).items():
        claim(op, functools.partial(_convert, convert), only=lambda node: LAYER in node.meta)


def _convert(convert: Callable[..., Any], ctx: Any, args: Sequence[Any], name: str) -> Any:
    return convert(Net(ctx, name), *args)
