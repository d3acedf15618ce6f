"""Converters for ModelOpt's quantizer nodes.

They claim every such node and refuse by raising: one that they declined would fall to Torch-TensorRT's
own converter, which emits FP4 in blocks of 16 whatever was asked.
"""

import functools
from collections.abc import Sequence
from typing import Any

import modelopt.torch.quantization  # noqa: F401  Defines the ops.
import torch
from torch import Tensor

from trtquant.backend.torch_trt import claim, current_node, device_target
from trtquant.converters import activations
from trtquant.converters.lowerings import LOWERINGS
from trtquant.converters.net import FLOAT_TYPES, ITensor, Net
from trtquant.converters.packed_ops import emit_weight
from trtquant.errors import InputError, about
from trtquant.planning import plan
from trtquant.readers.modelopt_quantizer import Bits, Quantizer, format_of, quantized_layer, unsupported

_QUANTIZE = torch.ops.tensorrt.quantize_op.default
_BLOCK_QUANTIZE = torch.ops.tensorrt.dynamic_block_quantize_op
OPS = (_QUANTIZE, _BLOCK_QUANTIZE.default, _BLOCK_QUANTIZE.overload)


def register() -> None:
    for op in OPS:
        claim(op, functools.partial(_convert, op))


def amax_argument(op: object, args: Sequence[Any]) -> Any:
    return args[1] if op is _QUANTIZE else args[2]


def quantizer_of(op: object, args: Sequence[Any], amax: object) -> Quantizer:
    """``amax`` is that argument's value if it is a constant."""
    if op is _QUANTIZE:
        block = None
        format = format_of(_bits(*args[2:4]), None, None)
    else:
        block = args[1]
        format = format_of(_bits(*args[3:5]), _bits(*args[5:7]), block)
    if not isinstance(amax, Tensor):
        raise InputError(
            "this quantizer is not calibrated, or finds its scale at run time, which trtquant cannot lower. "
            "Give mtq.quantize a forward_loop that reaches it, or disable it."
        )
    return Quantizer(format, amax, block)


def _bits(total: int, exponent: int) -> Bits:
    return (exponent, total - exponent - 1) if exponent else total


def _convert(op: object, ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    with about(name):
        net, x = Net(ctx, name), args[0]
        quantizer = quantizer_of(op, args, amax_argument(op, args))
        if isinstance(x, Tensor):  # A graph that did not go through the lowering passes.
            layer = quantized_layer(name, quantizer.pack(x), None)
            return emit_weight(net, plan(layer, device_target(net.settings), LOWERINGS), FLOAT_TYPES[x.dtype])
        activation = quantizer.activation()
        if activation.format == "fp8":
            return activations.fp8(net, x, activation)
        width = x.shape[-1] if x.shape[-1] != -1 else current_node(ctx).meta["val"].shape[-1]
        if not isinstance(width, int):
            raise unsupported("NVFP4 along an axis of dynamic length")
        rows = activations.nvfp4_rows(net, x, activation, width, width)
        return net.unflatten_rows(rows, x, width)
