"""Converters for the calls that the rules emit, each of which is one TensorRT layer.

They take only the nodes that the rules made. The other calls that rules emit, such as ``matmul``,
``convolution``, ``permute`` and the activations, go to Torch-TensorRT's own converters.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from trtquant.backend.context import current_node
from trtquant.backend.torch_trt import claim
from trtquant.converters.aten import arithmetic, attention, movement
from trtquant.converters.net import Net

LAYER = "trtquant_layer"


def register() -> None:
    for op, convert in (arithmetic.CONVERTERS | attention.CONVERTERS | movement.CONVERTERS).items():
        claim(op, functools.partial(_convert, convert), only=lambda node: LAYER in node.meta)


def _convert(convert: Callable[..., Any], ctx: Any, args: Sequence[Any], name: str) -> Any:
    return convert(Net(ctx, name), current_node(ctx), *args)
