"""Replaces ModelOpt's quantizer nodes in a graph by ``trtquant::`` ops, and packs their weights."""

import dataclasses
from typing import Any

import torch
from torch.fx import Node

from trtquant.converters.graph import COPIES, Editor, aten, skipping
from trtquant.converters.passes import fusion, modelopt_nodes
from trtquant.converters.passes.modelopt_nodes import OPS, activation_of, amax_of, name_of, quantizer_of
from trtquant.core.errors import about
from trtquant.formats import QuantizedLayer, QuantizedWeight
from trtquant.ops import library as ops
from trtquant.ops.planning import PlannedActivation
from trtquant.readers.modelopt_quantizer import SOURCE


def rewrite(editor: Editor) -> None:
    """A node whose operand is a constant quantizes a weight. Any other node quantizes an activation."""
    packed: dict[object, QuantizedWeight] = {}
    for node in editor.nodes(*OPS):
        if editor.is_constant(node.args[0]):
            _weight(editor, node, packed)
        elif not modelopt_nodes.calibrated_fp8(editor, node):  # Torch-TensorRT looks for those at attention.
            _activation(editor, node)


def _weight(editor: Editor, node: Node, packed: dict[object, QuantizedWeight]) -> None:
    quantizer, operand = quantizer_of(editor, node), skipping(node.args[0], COPIES)
    earlier = editor.planned(operand) if operand.target is ops.DEQUANTIZE else None
    is_fp8 = quantizer.format == "fp8" and not quantizer.has_many_scales
    if earlier and is_fp8 and not (earlier.layer.weight_rounding or earlier.layer.transforms_input):
        # W4A8 rounds a 4-bit weight a second time, to FP8.
        layer = dataclasses.replace(earlier.layer, weight_rounding=quantizer.activation())
    else:
        name = name_of(node).removesuffix(".0").removesuffix(".weight_quantizer")
        # A layer that is called twice has two nodes for one parameter, which must be packed only once.
        settings = [a for a in node.args if not isinstance(a, Node)]
        key = _origin([operand, amax_of(node.target, node.args), settings])
        if key not in packed:
            with about(name):
                packed[key] = quantizer.pack(editor.value(operand))
        layer = QuantizedLayer(name, SOURCE, packed[key])
    fusion.absorb_views(editor, editor.replace(node, editor.dequantize(node, layer, node.meta["val"].dtype)))


def _origin(value: Any) -> object:
    """A key that is equal for constants that are computed in the same way from the same attributes."""
    if isinstance(value, Node):
        return value.target, _origin(value.args), _origin(tuple(value.kwargs.items()))
    return tuple(map(_origin, value)) if isinstance(value, tuple | list) else value


def _activation(editor: Editor, node: Node) -> None:
    activation, scale = activation_of(editor, node), None
    if activation is None:
        quantizer = quantizer_of(editor, node)
        activation = quantizer.activation()
        if quantizer.amax is not None:
            scale = editor.constant(node, quantizer.scale())
        else:
            amax = editor.cast(node, amax_of(node.target, node.args), torch.float32)
            scale = editor.call(node, aten.div.Tensor, amax, activation.largest)
    spec = PlannedActivation(name_of(node), SOURCE, activation).spec()
    editor.replace(node, editor.call(node, ops.QUANTIZE, node.args[0], scale, spec))
