"""Torch-TensorRT converters for ``trtquant::linear``, ``trtquant::dequantize`` and ``trtquant::quantize``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtquant.backend.context import marks
from trtquant.backend.torch_trt import claim, exclude_from_folding, trt
from trtquant.converters.lowerings import BY_NAME, LOWERINGS, activations
from trtquant.converters.lowerings.linear import emit_linear, emit_weight
from trtquant.converters.net import FLOAT_TYPES, TORCH_FLOATS, ITensor, Net
from trtquant.core.errors import InputError, about
from trtquant.formats import ActivationQuant
from trtquant.ops import library as ops
from trtquant.ops.planning import Consumer, PlannedActivation, PlannedLayer, choose_lowering, kept

_NEVER_TRANSPOSE = {torch.ops.aten.embedding.default, torch.ops.aten.convolution.default}


def register() -> None:
    claim(ops.LINEAR, _convert_linear)
    claim(ops.DEQUANTIZE, _convert_dequantize)
    claim(ops.QUANTIZE, _convert_quantize)
    exclude_from_folding("trtquant_packed_weight", _keep_packed)


def emit_activation(net: Net, x: ITensor, activation: ActivationQuant, scale: Any = None) -> ITensor:
    """Adds a quantizer that is not part of a linear layer. ``scale`` is a scale that the graph supplies."""
    width = None
    if activations.needs_width(activation):
        width = x.shape[-1] if x.shape[-1] != -1 else net.node.meta["val"].shape[-1]
        if not isinstance(width, int):
            raise InputError(
                f"TensorRT cannot quantize to {activation.format.upper()} in blocks along an axis of dynamic "
                "length. Give that axis a fixed size, or disable this quantizer."
            )
    if scale is not None:
        scale = net.cast(net.tensor(scale), trt.float32)
        scale = net.with_rank(scale, len(x.shape)) if width is None else net.reshape(scale, 1, 1)
    return activations.standalone(net, x, activation, width, scale)


def _keep_packed(node: Node) -> list[Node]:
    """Constant folding would replace a dequantize node by a dense weight."""
    return [node] if node.target is ops.DEQUANTIZE else []


def _convert_dequantize(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    tensors, dtype, spec = args
    net, planned = _planned(ctx, spec, tensors, name, "other", dtype)
    values = emit_weight(net, planned, FLOAT_TYPES.get(dtype, trt.float32))
    consumers = {user.target for user in net.node.users}
    if BY_NAME[planned.lowering].has_block_dequantize and not consumers <= _NEVER_TRANSPOSE:
        # TensorRT-RTX 1.6 would move a later transpose into the block dequantize, and fail the build.
        values = net.no_op(values)
    # A tensor of bare codes is uint8 in the graph, but TensorRT allows uint8 only for inputs and outputs.
    return values if dtype.is_floating_point else net.cast(values, trt.int32)


def _convert_linear(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    x, tensors, bias, spec = args
    net, planned = _planned(ctx, spec, tensors, name, "linear", TORCH_FLOATS.get(x.dtype, x.dtype))
    x = net.tensor(x)
    y = emit_linear(net, x, planned, bias)
    marks(ctx).append((planned.layer.name, x, y))
    return y


def _convert_quantize(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    x, scale, spec = args
    planned = PlannedActivation.assemble(spec)
    with about(planned.name):
        net = Net(ctx, name)
        activation, x = kept(planned.activation, planned.target or net.forms.target), net.tensor(x)
        return net.add("identity", x) if activation is None else emit_activation(net, x, activation, scale)


def _planned(
    ctx: Any, spec: str, tensors: Sequence[Any], name: str, consumer: Consumer, dtype: torch.dtype
) -> tuple[Net, PlannedLayer]:
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise InputError(
            f"{name}: its packed weight is an input of the graph and not a constant. "
            'Compile with ir="dynamo", which exports the model with its weights, or use '
            "trtquant.compile_blocks."
        )
    planned = PlannedLayer.assemble(spec, tensors)
    with about(planned.layer.name):
        net = Net(ctx, name)
    if not planned.lowering:  # The graph did not go through our lowering pass, which would have chosen one.
        target, beside_fp8 = planned.target or net.forms.target, net.forms.beside_fp8
        planned, _ = choose_lowering(planned.layer, target, consumer, dtype, LOWERINGS, beside_fp8=beside_fp8)
    return net, planned
