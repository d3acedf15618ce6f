"""Defines the ``trtquant::`` ops, each with a plain PyTorch implementation and a fake one for export.

The arguments ``weight`` and ``spec`` are a ``PlannedLayer``'s tensors and its JSON (see ``spec.py``).
``linear`` includes the matmul because Torch-TensorRT's constant folder executes every op whose inputs are all
constants. A separate dequantize op would therefore cost a dense copy of the weight.
"""

import torch
from torch import Tensor

from trtquant.ops.planning import PlannedActivation, PlannedLayer, kept
from trtquant.ops.spec import read_spec


@torch.library.custom_op("trtquant::linear", mutates_args=())
def linear(x: Tensor, weight: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    """Quantizes the input as the engine would, and computes the matmul in the input's dtype."""
    planned = PlannedLayer.assemble(spec, weight)
    x = planned.layer.transformed(x)
    if planned.activation is not None:
        x = planned.activation.apply(x, planned.layer.input_scale)
    return torch.nn.functional.linear(x, planned.decoded(x.dtype), bias)


@linear.register_fake
def _(x: Tensor, weight: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    layer = read_spec(spec)
    rows, columns = layer.weight.shape
    torch._check(
        x.shape[-1] == columns, lambda: f"layer {layer.name!r} takes {columns} features, not {x.shape[-1]}"
    )
    torch._check(x.is_floating_point(), lambda: f"layer {layer.name!r} takes floats, not {x.dtype}")
    return x.new_empty((*x.shape[:-1], rows))


@torch.library.custom_op("trtquant::dequantize", mutates_args=())
def dequantize(weight: list[Tensor], dtype: torch.dtype, spec: str) -> Tensor:
    """Returns the dense weight, for any consumer other than a linear layer."""
    planned = PlannedLayer.assemble(spec, weight)
    return planned.layer.untransformed(planned.decoded(dtype))


@dequantize.register_fake
def _(weight: list[Tensor], dtype: torch.dtype, spec: str) -> Tensor:
    return weight[0].new_empty(read_spec(spec).weight.shape, dtype=dtype)


@torch.library.custom_op("trtquant::quantize", mutates_args=())
def quantize(x: Tensor, scale: Tensor | None, spec: str) -> Tensor:
    """Quantizes and dequantizes an activation. ``scale`` is given if the graph supplies it as a tensor."""
    planned = PlannedActivation.assemble(spec)
    activation = kept(planned.activation, planned.target)
    if activation is None:
        return x.clone(memory_format=torch.contiguous_format)
    return activation.apply(x, scale)


@quantize.register_fake
def _(x: Tensor, scale: Tensor | None, spec: str) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("trtquant::update_cache", mutates_args=())
def update_cache(cache: Tensor, new: Tensor, start: Tensor, total: int) -> Tensor:
    """Writes ``new`` into a KV cache at ``start``, and returns the first ``total`` tokens.

    The cache is ``[batch, heads, tokens, size]``. This implementation copies it, but an engine writes in
    place.
    """
    places = start[:, None, None, None] + torch.arange(new.shape[2], device=new.device)[:, None]
    return cache[:, :, :total].scatter(2, places.expand(new.shape), new).contiguous()


@update_cache.register_fake
def _(cache: Tensor, new: Tensor, start: Tensor, total: int) -> Tensor:
    return cache.new_empty((*cache.shape[:2], total, cache.shape[3]))


UPDATE_CACHE = torch.ops.trtquant.update_cache.default
LINEAR = torch.ops.trtquant.linear.default
DEQUANTIZE = torch.ops.trtquant.dequantize.default
QUANTIZE = torch.ops.trtquant.quantize.default
QUANTIZED = (LINEAR, DEQUANTIZE, QUANTIZE)
"""A graph that contains one of these ops comes from a prepared model."""
