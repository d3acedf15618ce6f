"""Converters for the ``trtquant::`` ops."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from trtquant import ops
from trtquant.backend.torch_trt import claim, exclude_from_folding, trt
from trtquant.converters import activations
from trtquant.converters.fp4 import Fp4Matmul
from trtquant.converters.lowerings import BY_NAME
from trtquant.converters.net import FLOAT_TYPES, DataType, ITensor, Net
from trtquant.errors import InputError, about
from trtquant.planning import PlannedLayer, layer_tag


def register() -> None:
    claim(ops.LINEAR, _convert_linear)
    claim(ops.DEQUANTIZE, _convert_dequantize)
    exclude_from_folding("trtquant_packed_weight", _keep_packed)


def emit_weight(net: Net, planned: PlannedLayer, dtype: DataType) -> ITensor:
    """The decoded weight, for any layer to read."""
    weight = planned.layer.weight
    net.metadata = layer_tag(planned.layer.name)
    values = BY_NAME[planned.lowering].emit(net, weight, dtype)
    if weight.padding:
        rows = net.reshape(values, weight.count // weight.stored_shape[-1], weight.stored_shape[-1])
        values = net.reshape(net.resize_columns(rows, weight.shape[-1]), *weight.shape)
    return values


def _keep_packed(node: Node) -> list[Node]:
    return [node] if node.target is ops.DEQUANTIZE else []


def _convert_dequantize(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    tensors, dtype, spec = args
    planned = _planned(spec, tensors, name)
    with about(planned.layer.name):
        return emit_weight(Net(ctx, name), planned, FLOAT_TYPES.get(dtype, trt.float32))


def _convert_linear(ctx: Any, args: Sequence[Any], name: str) -> ITensor:
    x, tensors, bias, spec = args
    planned = _planned(spec, tensors, name)
    with about(planned.layer.name):
        net = Net(ctx, name)
    x, weight = net.tensor(x), planned.layer.weight
    rows = _left_operand(net, x, planned)
    ones, outputs = [1] * (len(rows.shape) - 2), weight.shape[0]
    values = BY_NAME[planned.lowering].emit(net, weight, x.dtype)
    values = net.reshape(values, *ones, *weight.stored_shape)
    if net.settings.use_fp32_acc and x.dtype == trt.float16:
        rows, values = net.cast(rows, trt.float32), net.cast(values, trt.float32)
    plain, transposed = trt.MatrixOperation.NONE, trt.MatrixOperation.TRANSPOSE
    y = net.add("matrix_multiply", rows, plain, values, transposed, metadata=layer_tag(planned.layer.name))
    y = net.cast(y, x.dtype)
    if planned.lowering == Fp4Matmul.name:
        # This changes no value, but keeps the builder from moving later slices and transposes into the
        # matmul, after which TensorRT-RTX 1.6 decodes the weight (a fused QKV) or fails.
        y = net.add("activation", y, trt.ActivationType.LEAKY_RELU, alpha=1.0)
    if bias is not None:
        y = net.plus(y, net.reshape(net.tensor(bias), *ones, 1, outputs))
    return y if ones else net.unflatten_rows(y, x, outputs)


def _left_operand(net: Net, x: ITensor, planned: PlannedLayer) -> ITensor:
    """The quantized input, as a rule a matrix. Its width comes from the weight, and so is static."""
    weight, activation = planned.layer.weight, planned.activation
    features, stored = weight.shape[-1], weight.stored_shape[-1]
    if activation is None or activation.format == "fp8":
        rows = net.resize_columns(net.reshape(x, -1, features), stored)
        return rows if activation is None else activations.fp8(net, rows, activation)
    shape = tuple(x.shape)
    if planned.lowering == Fp4Matmul.name and shape[2:] == (stored,) and -1 in shape:
        return activations.nvfp4(net, x, activation)  # Flattening this one would cost a kernel.
    return activations.nvfp4_rows(net, x, activation, features, stored)


def _planned(spec: str, tensors: Sequence[Any], name: str) -> PlannedLayer:
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise InputError(
            f"{name}: its packed weight is an input of the graph and not a constant. "
            'Compile with ir="dynamo", which exports the model with its weights.'
        )
    return PlannedLayer.assemble(spec, tensors)
