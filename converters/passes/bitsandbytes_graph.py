"""Replaces bitsandbytes' ops in a graph by ``trtquant::`` ops or by ordinary PyTorch ops.

It refuses the ops that TensorRT cannot compute. The replacements are in ``bitsandbytes_4bit`` and
``bitsandbytes_int8``.
"""

import operator
from typing import Any

from torch.fx import Node

from trtquant.backend.context import module_path
from trtquant.converters.graph import Editor, arguments, aten
from trtquant.converters.passes import bitsandbytes_4bit, bitsandbytes_int8
from trtquant.core.errors import InputError, about

_REWRITES = bitsandbytes_4bit.REWRITES | bitsandbytes_int8.REWRITES
_QUANTIZERS = ("quantize_4bit", "quantize_blockwise", "int8_vectorwise_quant")
_TRAINING = "serves training, and an engine only runs a model. Export the forward pass under torch.no_grad()."
_UNKNOWN = "is not an op that trtquant can convert. Compute that step with other ops."
_ON_ACTIVATIONS = (
    "quantizes a value that is computed at run time, and TensorRT has no layer that searches a table. "
    "Apply it to weights only."
)


def op_of(node: Node) -> Any:
    """The bitsandbytes op that the node calls, or None. Export wraps ops that write to an argument."""
    op = node.args[0] if "auto_functionalized" in getattr(node.target, "__name__", "") else node.target
    return op if getattr(op, "namespace", None) == "bitsandbytes" else None


def refuse_training(nodes: Any) -> None:
    """Call this first. Training ops also change the model's state, and the error for that is less clear."""
    for op in filter(None, map(op_of, nodes)):
        if "optimizer" in _name(op) or _name(op) == "int8_double_quant":
            raise InputError(f"bitsandbytes::{_name(op)} {_TRAINING}")


def rewrite(editor: Editor) -> None:
    nodes = [node for node in editor.graph.nodes if op_of(node) is not None]
    refuse_training(nodes)
    # Go backwards, so that each op can still see the bitsandbytes ops that its arguments came from.
    for node in reversed([_functional(editor, node) for node in nodes]):
        if not _is_used(node):
            _erase(editor, node)
            continue
        with about(module_path(node) or node.name):
            result = _replacement(editor, node)
            if isinstance(result, list):
                _replace_results(editor, node, result)
            else:
                editor.replace(node, result)


def _replacement(editor: Editor, node: Node) -> Any:
    """A node, or a list of nodes for an op with several results."""
    name = _name(node.target)
    if name in _QUANTIZERS and editor.is_constant(node):
        return [None if part is None else editor.constant(node, part) for part in editor.value(node)]
    if name not in _REWRITES:
        raise InputError(f"bitsandbytes::{name} {_ON_ACTIVATIONS if name in _QUANTIZERS else _UNKNOWN}")
    return _REWRITES[name](editor, node, **{key.lower(): value for key, value in arguments(node).items()})


def _name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def _functional(editor: Editor, node: Node) -> Node:
    """Replaces an op's ``.out`` overload by the overload that returns its result."""
    op = op_of(node)
    is_out = op._overloadname == "out"
    if op is node.target:
        if is_out:  # The graph has not been functionalized.
            raise InputError(f"{node.name}: {op} writes in place. Call run_decompositions() on the program.")
        return node
    writes_a_view = any(key.startswith("_out_") and key != "_out_base_index" for key in node.kwargs)
    if not is_out or writes_a_view:
        raise InputError(f"{node.name}: {op} writes into part of a tensor. Let it return its result instead.")
    args = [node.kwargs.get(p.name, p.default_value) for p in op._schema.arguments if p.name != "out"]
    result = editor.call(node, op.overloadpacket.default, *args)
    for user in list(node.users):
        if user.args[1] == 0:  # The op's own result, which is None.
            editor.graph.erase_node(user)
        else:
            sizes = editor.sizes(node, result, user)
            editor.replace(user, editor.call(node, aten.reshape.default, result, sizes))
    editor.graph.erase_node(node)
    return result


def _replace_results(editor: Editor, node: Node, results: list[Node | None]) -> None:
    for user in list(node.users):
        index: Any = user.args[1]
        if index < len(results) and (result := results[index]) is not None and _is_used(user):
            editor.replace(user, result)
        elif _is_used(user):
            raise InputError(
                f"the model reads the outliers that {_name(node.target)} gives, and their number depends on "
                "the data. Pass them only to int8_mixed_scaled_mm."
            )
    _erase(editor, node)


def _is_used(node: Node) -> bool:
    """Whether the model uses this value. Export's assertions on the number of outliers do not count."""
    is_check = node.target in (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
    passes_on = node.target in (operator.getitem, operator.ge, operator.le, aten.sym_size.int) or op_of(node)
    return not is_check and (not passes_on or any(map(_is_used, node.users)))


def _erase(editor: Editor, node: Node) -> None:
    while node.users:
        _erase(editor, next(iter(node.users)))
    editor.graph.erase_node(node)
