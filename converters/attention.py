"""Gives attention whose three inputs are quantized to FP8 the form that TensorRT has an FP8 kernel for.

Torch-TensorRT asks for that kernel if attention reads the quantizers directly, and the build fails if there
is none. But a model with grouped queries repeats its keys and values after it has quantized them, and the
kernel takes no fewer than 32 keys. With one scale, rounding commutes with moving values and adding zeros.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from trtquant import ops
from trtquant.backend.ranges import size_range
from trtquant.converters import modelopt_nodes
from trtquant.converters.graph import COPIES, RESHAPES, Editor, arguments, aten, skipping
from trtquant.planning import PlannedActivation
from trtquant.readers.modelopt_quantizer import SOURCE

_NOTE = "trtquant_note"
_LEAST_KEYS, _WIDEST_HEAD = 32, 256
_IN_FP8 = "Attention reads it in FP8, and rounds its softmax to FP8 too."
ATTENTION = aten.scaled_dot_product_attention.default
MOVES = (
    *COPIES,
    *RESHAPES,
    aten.expand.default,
    aten.permute.default,
    aten.slice.Tensor,
    aten.unsqueeze.default,
)


def rewrite(editor: Editor) -> None:
    masks: dict[Node, Node] = {}
    for node in editor.nodes(ATTENTION):
        operands: list[Any] = list(node.args[:3])
        quantizers = [skipping(operand, MOVES) for operand in operands]
        if len(operands) < 3 or not all(_is_fp8(editor, quantizer) for quantizer in quantizers):
            continue
        if reason := _refusal(node):
            _hide(
                editor, quantizers, f"Attention reads the rounded values as floats, since in FP8 it {reason}."
            )
            continue
        values = [_unquantized(editor, node, operand) for operand in operands]
        if _lacks_keys(node):
            _mask_extra_keys(editor, node, masks)
            values[1:] = [_padded(editor, node, x, [0, 0, 0, _LEAST_KEYS], 0.0) for x in values[1:]]
        for index, (x, quantizer) in enumerate(zip(values, quantizers, strict=True)):
            node.update_arg(index, copy := _again(editor, node, quantizer, x))
            quantizer.meta[_NOTE] = copy.meta[_NOTE] = _IN_FP8


def note_on(quantizer: Node) -> str:
    return str(quantizer.meta.get(_NOTE, ""))


def _is_fp8(editor: Editor, node: Node) -> bool:
    activation = modelopt_nodes.activation_of(editor, node) if node.target in modelopt_nodes.OPS else None
    return activation is not None and activation.format == "fp8" and activation.scale is not None


def _refusal(node: Node) -> str | None:
    query, _, value = (operand.meta["val"] for operand in node.args[:3])  # type: ignore[union-attr]
    width = query.shape[-1]
    if query.dtype == torch.float32 or query.ndim != 4:
        return "needs 16-bit inputs with four axes"
    if not isinstance(width, int) or width % 8 or width > _WIDEST_HEAD or value.shape[-1] != width:
        return f"needs heads of one size, a multiple of 8 up to {_WIDEST_HEAD}"
    if _lacks_keys(node) and arguments(node)["is_causal"]:
        return f"needs {_LEAST_KEYS} keys or more at the least shape"
    return None


def _lacks_keys(node: Node) -> bool:
    return size_range(node.args[1].meta["val"].shape[-2])[0] < _LEAST_KEYS  # type: ignore[union-attr]


def _hide(editor: Editor, quantizers: list[Node], note: str) -> None:
    """As our own op, which Torch-TensorRT does not take for a request."""
    for node in dict.fromkeys(quantizers):
        activation = modelopt_nodes.activation_of(editor, node)
        assert activation is not None
        spec = PlannedActivation(modelopt_nodes.name_of(node), SOURCE, activation).spec()
        editor.replace(node, editor.call(node, ops.QUANTIZE, node.args[0], None, spec)).meta[_NOTE] = note


def _mask_extra_keys(editor: Editor, node: Node, masks: dict[Node, Node]) -> None:
    """Layers that shared a mask still do."""
    given = arguments(node)["attn_mask"]
    mask = masks.get(given) or _longer_mask(editor, node, given)
    if given is not None:
        masks[given] = mask
    node.args = (*node.args[:3], mask, *node.args[4:])
    node.kwargs = {key: value for key, value in node.kwargs.items() if key != "attn_mask"}


def _longer_mask(editor: Editor, node: Node, mask: Node | None) -> Node:
    keys: Any = node.args[1]
    like, count = keys.meta["val"], editor.size(node, keys, 2)
    if mask is None:
        mask = editor.call(node, aten.full.default, [1, 1, 1, count], 0, dtype=like.dtype, device=like.device)
    mask = editor.call(node, aten.expand.default, mask, [*[-1] * (mask.meta["val"].ndim - 1), count])
    if mask.meta["val"].dtype != torch.bool:
        return _padded(editor, node, mask, [0, _LEAST_KEYS], -math.inf)
    numbers = _padded(editor, node, editor.cast(node, mask, like.dtype), [0, _LEAST_KEYS], 0.0)
    return editor.cast(node, numbers, torch.bool)


def _padded(editor: Editor, before: Node, x: Node, sizes: list[int], value: float) -> Node:
    return editor.call(before, aten.constant_pad_nd.default, x, sizes, value)


def _unquantized(editor: Editor, before: Node, node: Any) -> Any:
    """The same moves, of the values that go into the quantizer."""
    if node.target not in MOVES:
        return node.args[0]
    return _again(editor, before, node, _unquantized(editor, before, node.args[0]))


def _again(editor: Editor, before: Node, node: Node, x: Node) -> Node:
    copy = editor.call(before, node.target, x, *node.args[1:], **node.kwargs)
    copy.meta["nn_module_stack"] = dict(node.meta.get("nn_module_stack", {}))
    return copy
