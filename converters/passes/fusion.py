"""Merges a packed weight, the matmul that uses it and that matmul's input quantizer into one linear op.

The builder fuses only layers that are next to each other. Also, Torch-TensorRT's constant folding would make
a dense copy of any weight whose op does not take an activation as well.
"""

import dataclasses
import operator
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from trtquant.backend.operands import operand_of
from trtquant.converters.graph import COPIES, RESHAPES, Editor, aten, is_random, skipping
from trtquant.converters.passes import modelopt_nodes
from trtquant.formats import ActivationQuant, QuantizedLayer, QuantizedWeight, constructors, slicing
from trtquant.ops import library as ops
from trtquant.ops.planning import PlannedActivation

_MATMULS = (aten.matmul.default, aten.mm.default)
_SPLITS = (aten.split_with_sizes.default, aten.split.Tensor, aten.chunk.default)


def absorb_views(editor: Editor, node: Node) -> None:
    """Replaces each cast, reshape or slice of a dequantize node by a dequantize node of that part."""
    planned = editor.planned(node)
    if planned is None:
        return
    views = [(user, user) for user in node.users]
    views += [(user, part) for user in node.users if user.target in _SPLITS for part in user.users]
    for user, result in views:
        weight = _viewed(planned.layer, node, user, result)
        if weight is not None:
            layer, dtype = dataclasses.replace(planned.layer, weight=weight), result.meta["val"].dtype
            absorb_views(editor, editor.replace(result, editor.dequantize(result, layer, dtype, planned)))


def join_products(editor: Editor, node: Node) -> None:
    """Replaces each ``linear(x, weight, bias)`` and ``x @ weight.t()`` by ``trtquant::linear``."""
    planned = editor.planned(node)
    if planned is None or len(planned.layer.weight.shape) != 2 or not node.meta["val"].is_floating_point():
        return
    for product, x, bias in _products(node, transposed=False):
        if not editor.is_constant(x) and (bias is None or bias.meta["val"].ndim == 1):
            editor.replace(product, editor.linear(product, x, planned.layer, bias, planned))


def absorb_input_quantizer(editor: Editor, node: Node) -> None:
    """Moves the quantizer on a linear op's input into that op."""
    planned, x = editor.planned(node), node.args[0]
    if planned is None or planned.layer.activation is not None or planned.layer.transforms_input:
        return
    quantizer, columns = skipping(x, COPIES + RESHAPES), planned.layer.weight.shape[-1]
    activation, scale = activation_of(editor, quantizer), None
    if planned.layer.weight.is_input and (found := with_input_scale(quantizer)):
        activation, scale = found
    if activation is None or not _has_columns(quantizer, columns):
        return
    # Reshapes that keep the last axis can come after the matmul, where they cost no kernel.
    source = skipping(quantizer.args[0], COPIES + RESHAPES)
    source = source if _has_columns(source, columns) else quantizer.args[0]
    layer = dataclasses.replace(planned.layer, activation=activation, input_scale=scale)
    product = editor.linear(node, source, layer, node.args[2], planned)
    shaped = skipping(x, (*COPIES, quantizer.target))
    if shaped is not source and shaped.target in RESHAPES:
        shape = [*shaped.args[1][:-1], layer.weight.shape[0]]
        product = editor.call(node, aten.reshape.default, product, shape)
    editor.replace(node, product)


def settle_first_ranks(editor: Editor) -> None:
    """Records the rank of each per-token ModelOpt quantizer's first input, if it was never called before.

    ModelOpt fixes the axes that share a scale on a quantizer's first call, which is then in this graph.
    """
    ranks: dict[str, int] = {}
    for node in editor.nodes(ops.LINEAR):
        planned = editor.planned(node)
        if planned is not None and (activation := planned.layer.activation) and activation.first_rank == 0:
            rank = ranks.setdefault(planned.layer.name, node.meta["val"].ndim)
            activation = dataclasses.replace(activation, first_rank=rank)
            layer = dataclasses.replace(planned.layer, activation=activation)
            node.update_arg(3, dataclasses.replace(planned, layer=layer).spec())


def share_inputs(editor: Editor) -> None:
    """Makes linear ops read the same node if their inputs are computed in the same way.

    The builder would merge those inputs anyway. Doing it here lets the converters see which layers share an
    input, so that they can quantize it once, or copy it (see ``workarounds/joined_matmuls.py``).
    """
    first: dict[str, Node] = {}
    same: dict[Node, Node] = {}
    for node in editor.graph.nodes:
        if node.target in COPIES:
            same[node] = same[node.args[0]]
        elif node.target is ops.LINEAR or is_random(node):
            same[node] = node
        else:
            call = node.op, node.target, map_arg((node.args, node.kwargs), same.__getitem__)
            same[node] = first.setdefault(repr(call), node)
    for node in editor.nodes(ops.LINEAR):
        node.update_arg(0, same[node.all_input_nodes[0]])


def activation_of(editor: Editor, node: Any) -> ActivationQuant | None:
    """How the node quantizes an activation. None if it does not, or if its scale comes from the graph."""
    if not isinstance(node, Node) or not node.args or editor.is_constant(node.args[0]):
        return None
    if node.target is ops.QUANTIZE and node.args[1] is None:
        return PlannedActivation.assemble(str(node.args[2])).activation
    return modelopt_nodes.activation_of(editor, node) if node.target in modelopt_nodes.OPS else None


def with_input_scale(node: Any) -> tuple[ActivationQuant, Tensor] | None:
    """If the node is a quantizer whose calibrated scale is an operand: how it quantizes, and that scale."""
    if getattr(node, "target", None) is not ops.QUANTIZE or (operand := operand_of(node.args[1])) is None:
        return None
    activation = PlannedActivation.assemble(str(node.args[2])).activation
    return dataclasses.replace(activation, scale=1.0), operand.tensor


def _viewed(layer: QuantizedLayer, node: Node, user: Node, result: Node) -> QuantizedWeight | None:
    """The packed weight that equals ``result``, a view of ``node`` made by ``user``. Else None."""
    weight, args = layer.weight, [*user.args, None, None, None, None]
    if args[0] is not node or user.all_input_nodes != [node] or not hasattr(result.meta.get("val"), "shape"):
        return None
    before, after = node.meta["val"], result.meta["val"]
    if user.target in COPIES:
        return weight
    if user.target is aten._to_copy.default:
        # This rounds the weight once where the model rounds it twice, which can differ in the last bit only.
        is_float_cast = after.is_floating_point() and after.device == before.device
        return weight if is_float_cast and not layer.weight_rounding else None
    if user.target in RESHAPES and not (layer.transforms_input or layer.activation):
        return slicing.reshaped(weight, tuple(after.shape))
    if user.target is aten.slice.Tensor and args[4] in (None, 1) and after.numel():
        axis = (args[1] or 0) % before.ndim
        start = slice(args[2], args[3]).indices(before.shape[axis])[0]
        if axis == 0 and before.ndim > 1 and not weight.is_input:  # A network reads only whole inputs.
            return slicing.rows(weight, start, start + len(after))
        # Dropped columns stay stored, so take only a slice that drops less than a block, such as padding.
        width = weight.stored_shape[-1]
        drops_little = 0 <= width - after.shape[-1] < min(weight.block, width)
        if axis == before.ndim - 1 and start == 0 and drops_little and not layer.transforms_input:
            cropped = slicing.first_columns(weight, after.shape[-1])
            return cropped if weight.is_input else constructors.compacted(cropped)
    splits_rows = user.target in _SPLITS and result.target is operator.getitem and not args[2]
    if splits_rows and before.ndim > 1 and after.numel() and not weight.is_input:
        start = sum(len(part) for part in user.meta["val"][: result.args[1]])
        return slicing.rows(weight, start, start + len(after))
    return None


def _products(weight: Node, *, transposed: bool) -> list[tuple[Node, Any, Any]]:
    """Each node that uses the weight as a linear layer does, with its input and its bias."""
    found: list[tuple[Node, Any, Any]] = []
    for user in weight.users:
        args = [*user.args, None]
        if user.args.count(weight) != 1:
            continue
        if user.target in COPIES or _is_transpose(user):
            found += _products(user, transposed=transposed != _is_transpose(user))
        elif user.target is aten.linear.default and args[1] is weight and not transposed:
            found.append((user, args[0], args[2]))
        elif user.target in _MATMULS and args[1] is weight and transposed:
            found.append((user, args[0], None))
        elif user.target is aten.addmm.default and args[2] is weight and transposed and not user.kwargs:
            found.append((user, args[1], args[0]))
    return found


def _is_transpose(node: Node) -> bool:
    swaps_axes = node.target is aten.permute.default and node.args[1] in ([1, 0], (1, 0))
    return swaps_axes or node.target is aten.t.default


def _has_columns(node: Node, columns: int) -> bool:
    shape = node.meta["val"].shape
    return len(shape) > 0 and isinstance(shape[-1], int) and shape[-1] == columns
