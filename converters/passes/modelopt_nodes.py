"""Interprets ModelOpt's quantizer nodes in a graph, and has their converters.

The converters accept every such node in a graph that we lower, and raise an error for an unsupported one. If
they declined it, Torch-TensorRT's own converter would take it, and that emits FP4 in blocks of 16 whatever
the node asks for.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import modelopt.torch.quantization  # noqa: F401  Defines the ops.
import torch
from torch import Tensor
from torch.fx import Node

from trtquant.backend.context import module_path
from trtquant.backend.torch_trt import claim
from trtquant.converters.graph import COPIES, Editor, aten, skipping
from trtquant.converters.lowerings import LOWERINGS
from trtquant.converters.lowerings.linear import emit_weight
from trtquant.converters.lowerings.op_converters import emit_activation
from trtquant.converters.net import FLOAT_TYPES, ITensor, Net
from trtquant.core.errors import InputError, about
from trtquant.formats import ActivationQuant, QuantizedLayer
from trtquant.formats.activation import INT8_RANGE
from trtquant.ops.planning import PlannedActivation, choose_lowering
from trtquant.readers.modelopt_quantizer import SOURCE, Bits, Quantizer, bounds_of, format_of

_QUANTIZE = torch.ops.tensorrt.quantize_op.default
_BLOCK_QUANTIZE = torch.ops.tensorrt.dynamic_block_quantize_op
OPS = (_QUANTIZE, _BLOCK_QUANTIZE.default, _BLOCK_QUANTIZE.overload)
LEFT = "trtquant_left"
"""The key in a node's metadata that leaves the node to Torch-TensorRT's own converter."""
_UNCALIBRATED = (
    "this quantizer is not calibrated, or it computes one scale for the whole tensor at run time (the graph "
    "does not show which). Give mtq.quantize a forward_loop that reaches it, or disable it."
)


def register() -> None:
    for op in OPS:
        claim(op, _convert, only=lambda node: LEFT not in node.meta)


def name_of(node: Node) -> str:
    """The quantizer's path. It is only for reports and messages."""
    is_quantizer = any("Quantizer" in str(kind) for _, kind in node.meta.get("nn_module_stack", {}).values())
    path = module_path(node)
    return path if path and is_quantizer else ".".join(filter(None, [path, node.name]))


def amax_of(op: object, args: Sequence[Any]) -> Any:
    return args[1] if op is _QUANTIZE else args[2]


def quantizer_of(editor: Editor, node: Node) -> Quantizer:
    """The node's quantizer. Its ``amax`` is None if the graph computes that value at run time."""
    amax = amax_of(node.target, node.args)
    with about(name_of(node)):
        constant = editor.value(amax) if editor.is_constant(amax) else None
        quantizer = _quantizer(node.target, node.args, constant)
        if isinstance(amax, Node) and constant is None:
            if amax.meta["val"].ndim == 0 and not _is_largest_of_each_row(amax, node.args[0]):
                raise InputError(_UNCALIBRATED)
            quantizer = dataclasses.replace(quantizer, span="row")
        elif amax is None and not quantizer.format.startswith("mx"):
            raise InputError(_UNCALIBRATED)
    return quantizer


def activation_of(editor: Editor, node: Node) -> ActivationQuant | None:
    """How the node quantizes its input, or None if its scales have to come from the graph."""
    quantizer, amax = quantizer_of(editor, node), amax_of(node.target, node.args)
    with about(name_of(node)):
        activation = quantizer.activation()
    computed = isinstance(amax, Node) and not editor.is_constant(amax)
    if quantizer.has_many_scales or (computed and not _is_largest_of_each_row(amax, node.args[0])):
        return None
    return activation


def calibrated_fp8(editor: Editor, node: Node) -> PlannedActivation | None:
    """The node's quantizer, if this is a ModelOpt node that quantizes to FP8 with one calibrated scale."""
    activation = activation_of(editor, node) if node.target in OPS else None
    if activation is None or activation.format != "fp8" or activation.scale is None:
        return None
    return PlannedActivation(name_of(node), SOURCE, activation)


def _is_largest_of_each_row(amax: Node, x: Any) -> bool:
    """Matches ``maximum(abs(amax(x, -1)), abs(amin(x, -1)))``, which is ModelOpt's per-token amax."""
    amax = skipping(amax, (*COPIES, aten.squeeze.default, aten.squeeze.dims))
    operands = amax.all_input_nodes
    if amax.target is not aten.maximum.default or any(a.target is not aten.abs.default for a in operands):
        return False
    ends: list[Any] = [operand.args[0] for operand in operands]
    last_axis = ([-1], [x.meta["val"].ndim - 1])
    return {end.target for end in ends} == {aten.amax.default, aten.amin.default} and all(
        skipping(end.args[0], COPIES) is skipping(x, COPIES)
        and len(end.args) > 1
        and list(end.args[1]) in last_axis
        for end in ends
    )


def _quantizer(op: object, args: Sequence[Any], amax: Tensor | None) -> Quantizer:
    if op is not _QUANTIZE:
        return Quantizer(format_of(_bits(*args[3:5]), _bits(*args[5:7]), args[1]), amax, args[1], INT8_RANGE)
    bits = _bits(*args[2:4])
    format = format_of(bits, None, None)
    return Quantizer(format, amax, None, bounds_of(bits, unsigned=args[4], narrow_range=args[5]))


def _bits(total: int, exponent: int) -> Bits:
    return (exponent, total - exponent - 1) if exponent else total


def _convert(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    """Our lowering pass leaves only calibrated FP8 activations. Other nodes come if it was skipped."""
    with about(name):
        net = Net(ctx, name)
        x, amax = args[0], amax_of(net.node.target, args)
        quantizer = _quantizer(net.node.target, args, amax if isinstance(amax, Tensor) else None)
        if quantizer.amax is None and not quantizer.format.startswith("mx"):
            raise InputError(_UNCALIBRATED)
        if isinstance(x, Tensor):
            layer = QuantizedLayer(name, SOURCE, quantizer.pack(x))
            planned, _ = choose_lowering(
                layer, net.forms.target, "other", x.dtype, LOWERINGS, beside_fp8=net.forms.beside_fp8
            )
            return emit_weight(net, planned, FLOAT_TYPES[x.dtype])
        scale = quantizer.scale() if quantizer.has_many_scales else None
        return emit_activation(net, x, quantizer.activation(), scale)
