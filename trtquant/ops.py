"""The ``trtquant::`` ops, each with a plain PyTorch implementation.

``weight`` and ``spec`` are a PlannedLayer taken apart. ``linear`` takes the activation as well because
Torch-TensorRT's constant folder executes any op on constants alone, which costs a dense copy.
"""

import torch
from torch import Tensor

from trtquant.planning import PlannedActivation, PlannedLayer, kept, read_spec


@torch.library.custom_op("trtquant::linear", mutates_args=())
def linear(x: Tensor, weight: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    """Quantizes the input as planned, and multiplies in the input's type."""
    planned = PlannedLayer.assemble(spec, weight)
    x = planned.layer.transformed(x)
    if planned.activation is not None:
        x = planned.activation.apply(x)
    return torch.nn.functional.linear(x, planned.decoded(x.dtype), bias)


@linear.register_fake
def _(x: Tensor, weight: list[Tensor], bias: Tensor | None, spec: str) -> Tensor:
    layer = read_spec(spec)
    rows, columns = layer["weight"]["shape"]
    torch._check(
        x.shape[-1] == columns, lambda: f"{layer['name']} takes {columns} features, not {x.shape[-1]}"
    )
    torch._check(x.is_floating_point(), lambda: f"{layer['name']} takes floats, not {x.dtype}")
    return x.new_empty((*x.shape[:-1], rows))


@torch.library.custom_op("trtquant::dequantize", mutates_args=())
def dequantize(weight: list[Tensor], dtype: torch.dtype, spec: str) -> Tensor:
    """For a packed weight that something other than a linear layer reads."""
    planned = PlannedLayer.assemble(spec, weight)
    return planned.layer.untransformed(planned.decoded(dtype))


@dequantize.register_fake
def _(weight: list[Tensor], dtype: torch.dtype, spec: str) -> Tensor:
    return weight[0].new_empty(read_spec(spec)["weight"]["shape"], dtype=dtype)


@torch.library.custom_op("trtquant::quantize", mutates_args=())
def quantize(x: Tensor, scale: Tensor | None, spec: str) -> Tensor:
    """Quantizes and dequantizes an activation. ``scale`` is for one that the graph supplies."""
    planned = PlannedActivation.assemble(spec)
    activation = kept(planned.activation, planned.target)
    return (
        x.clone(memory_format=torch.contiguous_format) if activation is None else activation.apply(x, scale)
    )


@quantize.register_fake
def _(x: Tensor, scale: Tensor | None, spec: str) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("trtquant::update_cache", mutates_args=())
def update_cache(cache: Tensor, new: Tensor, start: Tensor, total: int) -> Tensor:
    """The first tokens of ``[batch, heads, tokens, size]``, once written. An engine writes in place."""
    places = start[:, None, None, None] + torch.arange(new.shape[2], device=new.device)[:, None]
    return cache[:, :, :total].scatter(2, places.expand(new.shape), new).contiguous()


@update_cache.register_fake
def _(cache: Tensor, new: Tensor, start: Tensor, total: int) -> Tensor:
    return cache.new_empty((*cache.shape[:2], total, cache.shape[3]))


UPDATE_CACHE = torch.ops.trtquant.update_cache.default
LINEAR = torch.ops.trtquant.linear.default
DEQUANTIZE = torch.ops.trtquant.dequantize.default
QUANTIZE = torch.ops.trtquant.quantize.default
