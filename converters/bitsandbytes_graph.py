"""Turns bitsandbytes' ops into ours, or into plain ones, and refuses those with no TensorRT meaning."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from trtquant.converters import bitsandbytes_4bit, bitsandbytes_int8
from trtquant.converters.graph import Editor, aten, module_path
from trtquant.errors import InputError, about

_REWRITES: dict[str, Callable[..., Node]] = {**bitsandbytes_4bit.REWRITES, **bitsandbytes_int8.REWRITES}
_QUANTIZERS = ("quantize_4bit", "quantize_blockwise", "int8_vectorwise_quant")
_TRAINING = "serves training, and an engine only runs a model. Export the forward pass under torch.no_grad()."
_ON_ACTIVATIONS = (
    "quantizes a value that is computed at run time, and TensorRT has no layer that searches a table. "
    "Apply it to weights only."
)


def op_of(node: Node) -> Any:
    """The bitsandbytes op that the node calls, or None. Export wraps one that writes to an argument."""
    op = node.args[0] if "auto_functionalized" in getattr(node.target, "__name__", "") else node.target
    return op if getattr(op, "namespace", None) == "bitsandbytes" else None


def refuse_training(nodes: Any) -> None:
    """Ahead of all else, since these also change the model's state, which has a vaguer message."""
    for op in filter(None, map(op_of, nodes)):
        if "optimizer" in _name(op) or _name(op) == "int8_double_quant":
            raise InputError(f"bitsandbytes::{_name(op)} {_TRAINING}")


def rewrite(editor: Editor) -> None:
    nodes = [node for node in editor.graph.nodes if op_of(node) is not None]
    refuse_training(nodes)
    # The last first, so that each op still sees which ones its arguments came from.
    for node in reversed([_functional(editor, node) for node in nodes]):
        name = _name(node.target)
        if not _is_read(node):
            _erase(editor, node)
            continue
        with about(module_path(node) or node.name):
            if name in _QUANTIZERS and editor.is_constant(node):
                _fold(editor, node)
            elif name == "int8_vectorwise_quant":
                _unpack(editor, node, bitsandbytes_int8.quantized(editor, node, **_arguments(node)))
            elif name in _REWRITES:
                result = _REWRITES[name](editor, node, **_arguments(node))
                _unpack(editor, node, [result]) if name == "int8_mixed_scaled_mm" else editor.replace(
                    node, result
                )
            else:
                why = (
                    _ON_ACTIVATIONS
                    if name in _QUANTIZERS
                    else "has no meaning in TensorRT that trtquant knows."
                )
                raise InputError(f"bitsandbytes::{name} {why}")


def _name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def _arguments(node: Node, op: Any = None) -> dict[str, Any]:
    """By the names in the op's schema, in lower case."""
    parameters = (op or node.target)._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((p.name for p in parameters), () if op else node.args, strict=False)) | node.kwargs
    return {p.name.lower(): given.get(p.name, p.default_value) for p in parameters if p.name != "out"}


def _functional(editor: Editor, node: Node) -> Node:
    """An ``.out`` form becomes the op that returns its result."""
    op = op_of(node)
    if op is node.target:
        if getattr(op, "_overloadname", "") == "out":  # In a graph that did not go through functionalization.
            raise InputError(f"{node.name}: run the graph's decompositions before compiling it.")
        return node
    if op._overloadname != "out" or any(
        key.startswith("_out_") and key != "_out_base_index" for key in node.kwargs
    ):
        raise InputError(f"{node.name}: {op} writes into part of a tensor. Let it return its result instead.")
    result = editor.call(node, op.overloadpacket.default, *_arguments(node, op).values())
    for user in list(node.users):
        if user.args[1] == 0:  # The op's own result, which is None.
            editor.graph.erase_node(user)
        else:
            editor.replace(
                user, editor.call(node, aten.reshape.default, result, editor.sizes(node, result, user))
            )
    editor.graph.erase_node(node)
    return result


def _fold(editor: Editor, node: Node) -> None:
    _unpack(
        editor, node, [None if part is None else editor.constant(node, part) for part in editor.value(node)]
    )


def _unpack(editor: Editor, node: Node, results: list[Node | None]) -> None:
    for user in list(node.users):
        index: Any = user.args[1]
        if index < len(results) and (result := results[index]) is not None and _is_read(user):
            editor.replace(user, result)
        elif _is_read(user):
            raise InputError(
                f"the model reads the outliers that {_name(node.target)} gives, and their number depends on "
                "the data. Pass them only to int8_mixed_scaled_mm."
            )
    _erase(editor, node)


def _is_read(node: Node) -> bool:
    """Export asserts that a number of outliers is not negative, which reads nothing."""
    is_check = node.target in (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
    passes_on = node.target in (operator.getitem, operator.ge, operator.le, aten.sym_size.int) or op_of(node)
    return not is_check and (not passes_on or any(map(_is_read, node.users)))


def _erase(editor: Editor, node: Node) -> None:
    while node.users:
        _erase(editor, next(iter(node.users)))
    editor.graph.erase_node(node)
