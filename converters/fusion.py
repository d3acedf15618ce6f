"""Joins a packed weight with the product that reads it, and with the quantizer on that product's input.

The builder fuses only what it sees side by side, and Torch-TensorRT's constant folder would make a dense
copy of any weight whose op takes no activation.
"""

import dataclasses
import operator
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from trtquant import ops
from trtquant.converters import modelopt_nodes
from trtquant.converters.graph import COPIES, RESHAPES, Editor, aten, is_random, skipping
from trtquant.formats import ActivationQuant, QuantizedLayer, QuantizedWeight, assembly, cutting
from trtquant.planning import PlannedActivation

_MATMULS = (aten.matmul.default, aten.mm.default)


def absorb_views(editor: Editor, node: Node) -> None:
    """A cast, reshape or slice of a dequantize node becomes a dequantize node of its own."""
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
    """Each ``linear(x, weight, bias)`` and ``x @ weight.t()`` becomes our linear op."""
    planned = editor.planned(node)
    if planned is None or len(planned.layer.weight.shape) != 2 or not node.meta["val"].is_floating_point():
        return
    for product, x, bias in _products(node, transposed=False):
        if not editor.is_constant(x) and (bias is None or bias.meta["val"].ndim == 1):
            editor.replace(product, editor.linear(product, x, planned.layer, bias, planned))


def absorb_input_quantizer(editor: Editor, node: Node) -> None:
    planned, x = editor.planned(node), node.args[0]
    if planned is None or planned.layer.activation is not None or planned.layer.transforms_input:
        return
    quantizer, columns = skipping(x, COPIES + RESHAPES), planned.layer.weight.shape[-1]
    activation = activation_of(editor, quantizer)
    if activation is None or not _has_columns(quantizer, columns):
        return
    # Reshapes that keep the last axis can come after the product, where they cost no kernel.
    source = skipping(quantizer.args[0], COPIES + RESHAPES)
    source = source if _has_columns(source, columns) else quantizer.args[0]
    layer = dataclasses.replace(planned.layer, activation=activation)
    product = editor.linear(node, source, layer, node.args[2], planned)
    shaped = skipping(x, (*COPIES, quantizer.target))
    if shaped is not source and shaped.target in RESHAPES:
        product = editor.call(
            node, aten.reshape.default, product, [*shaped.args[1][:-1], layer.weight.shape[0]]
        )
    editor.replace(node, product)


def settle_first_ranks(editor: Editor) -> None:
    """A ModelOpt quantizer that was never called takes its axes from its first call in the graph."""
    ranks: dict[str, int] = {}
    for node in editor.nodes(ops.LINEAR):
        planned = editor.planned(node)
        if planned is not None and (activation := planned.layer.activation) and activation.first_rank == 0:
            rank = ranks.setdefault(planned.layer.name, node.meta["val"].ndim)
            activation = dataclasses.replace(activation, first_rank=rank)
            layer = dataclasses.replace(planned.layer, activation=activation)
            node.update_arg(3, dataclasses.replace(planned, layer=layer).spec())


def share_inputs(editor: Editor) -> None:
    """Layers whose inputs are computed in the same way read one node, as the builder will have them do."""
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
    """Of a node that quantizes an activation and needs nothing but that activation."""
    if not isinstance(node, Node) or not node.args or editor.is_constant(node.args[0]):
        return None
    if node.target is ops.QUANTIZE and node.args[1] is None:
        return PlannedActivation.assemble(str(node.args[2])).activation
    return modelopt_nodes.activation_of(editor, node) if node.target in modelopt_nodes.OPS else None


_SPLITS = (aten.split_with_sizes.default, aten.split.Tensor, aten.chunk.default)


def _viewed(layer: QuantizedLayer, node: Node, user: Node, result: Node) -> QuantizedWeight | None:
    weight, args = layer.weight, [*user.args, None, None, None, None]
    if args[0] is not node or user.all_input_nodes != [node] or not hasattr(result.meta.get("val"), "shape"):
        return None
    before, after = node.meta["val"], result.meta["val"]
    if user.target in COPIES:
        return weight
    if user.target is aten._to_copy.default:
        # Rounding twice gives other values than rounding once, but only in the last bit.
        return (
            weight
            if after.is_floating_point() and after.device == before.device and not layer.weight_rounding
            else None
        )
    if user.target in RESHAPES:
        return (
            None
            if layer.transforms_input or layer.activation
            else cutting.reshaped(weight, tuple(after.shape))
        )
    if user.target is aten.slice.Tensor and args[4] in (None, 1) and after.numel():
        axis = (args[1] or 0) % before.ndim
        start = slice(args[2], args[3]).indices(before.shape[axis])[0]
        if axis == 0 and before.ndim > 1:
            return cutting.rows(weight, start, start + len(after))
        # Only the padding of the last block: a slice of more would store what it drops.
        fills_block = (
            0 <= weight.stored_shape[-1] - after.shape[-1] < min(weight.block, weight.stored_shape[-1])
        )
        if axis == before.ndim - 1 and start == 0 and fills_block and not layer.transforms_input:
            return assembly.compacted(cutting.first_columns(weight, after.shape[-1]))
    if (
        user.target in _SPLITS
        and result.target is operator.getitem
        and not args[2]
        and before.ndim > 1
        and after.numel()
    ):
        start = sum(len(part) for part in user.meta["val"][: result.args[1]])
        return cutting.rows(weight, start, start + len(after))
    return None


def _products(weight: Node, *, transposed: bool) -> list[tuple[Node, Any, Any]]:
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
    return node.target is aten.t.default or (
        node.target is aten.permute.default and node.args[1] in ([1, 0], (1, 0))
    )


def _has_columns(node: Node, columns: int) -> bool:
    shape = node.meta["val"].shape
    return len(shape) > 0 and isinstance(shape[-1], int) and shape[-1] == columns
