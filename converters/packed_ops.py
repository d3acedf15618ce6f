"""Converters for the ``trtquant::`` ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtquant import ops
from trtquant.backend.context import current_node, device_target, marks
from trtquant.backend.torch_trt import claim, exclude_from_folding, trt
from trtquant.converters import activations, sharing
from trtquant.converters.linear import emit_linear, emit_weight
from trtquant.converters.lowerings import BY_NAME, LOWERINGS
from trtquant.converters.net import FLOAT_TYPES, TORCH_FLOATS, ITensor, Net
from trtquant.errors import InputError, about
from trtquant.formats import ActivationQuant
from trtquant.planning import PlannedActivation, PlannedLayer, Reader, kept, plan

_MOVE_NO_AXIS = {torch.ops.aten.embedding.default, torch.ops.aten.convolution.default}


def register() -> None:
    claim(ops.LINEAR, _convert_linear)
    claim(ops.DEQUANTIZE, _convert_dequantize)
    claim(ops.QUANTIZE, _convert_quantize)
    exclude_from_folding("trtquant_packed_weight", _keep_packed)


def emit_activation(
    ctx: Any, net: Net, x: ITensor, activation: ActivationQuant, scale: Any = None
) -> ITensor:
    """A quantizer that belongs to no weight. ``scale`` is one that the graph supplies."""
    width = None
    if activations.needs_width(activation):
        width = x.shape[-1] if x.shape[-1] != -1 else current_node(ctx).meta["val"].shape[-1]
        if not isinstance(width, int):
            raise InputError(
                f"TensorRT cannot quantize to {activation.format.upper()} in blocks along an axis of dynamic "
                "length. Fix that axis, or disable this quantizer."
            )
    if scale is not None:
        scale, rank = net.cast(net.tensor(scale), trt.float32), 2 if width else len(x.shape)
        if width is not None:
            scale = net.reshape(scale, 1, 1)
        elif missing := rank - len(scale.shape):
            axes = net.constant(torch.arange(missing, dtype=torch.int32), trt.int32, (missing,))
            scale = net.add("unsqueeze", scale, axes) if missing > 0 else net.reshape(scale, *[1] * rank)
    return activations.standalone(net, x, activation, width, scale)


def _keep_packed(node: Node) -> list[Node]:
    return [node] if node.target is ops.DEQUANTIZE else []


def _convert_dequantize(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    tensors, dtype, spec = args
    net, planned = _planned(ctx, spec, tensors, name, "other", dtype)
    values = emit_weight(net, planned, FLOAT_TYPES.get(dtype, trt.float32))
    readers = {user.target for user in current_node(ctx).users}
    if BY_NAME[planned.lowering].has_block_dequantize and not readers <= _MOVE_NO_AXIS:
        values = net.barrier(values)  # With a transpose moved into that layer, TensorRT-RTX 1.6 fails.
    # Bare codes are uint8 in the graph, which TensorRT has only for inputs and outputs.
    return values if dtype.is_floating_point else net.cast(values, trt.int32)


def _convert_linear(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    x, tensors, bias, spec = args
    net, planned = _planned(ctx, spec, tensors, name, "linear", TORCH_FLOATS.get(x.dtype, x.dtype))
    x, net.shares_kernels = net.tensor(x), sharing.is_marked(ctx)
    is_result = any(user.op == "output" for user in current_node(ctx).users)
    y = emit_linear(net, x, planned, bias, is_result=is_result)
    marks(ctx).append((planned.layer.name, x, y))
    return y


def _convert_quantize(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    x, scale, spec = args
    planned = PlannedActivation.assemble(spec)
    with about(planned.name):
        net = Net(ctx, name)
        activation, x = kept(planned.activation, planned.target or device_target(net.settings)), net.tensor(x)
        return (
            net.add("identity", x) if activation is None else emit_activation(ctx, net, x, activation, scale)
        )


def _planned(
    ctx: Any, spec: str, tensors: Sequence[Any], name: str, reader: Reader, dtype: torch.dtype
) -> tuple[Net, PlannedLayer]:
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise InputError(
            f"{name}: its packed weight is an input of the graph and not a constant. "
            'Compile with ir="dynamo", which exports the model with its weights.'
        )
    planned = PlannedLayer.assemble(spec, tensors)
    with about(planned.layer.name):
        net = Net(ctx, name)
    if not planned.lowering:  # A graph that did not go through the lowering passes.
        planned, _ = plan(
            planned.layer,
            planned.target or device_target(net.settings),
            reader,
            dtype,
            LOWERINGS,
            planned.prefer,
        )
    return net, planned
