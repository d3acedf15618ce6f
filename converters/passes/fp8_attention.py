"""Rewrites attention with FP8 queries, keys and values into the form that TensorRT's FP8 kernel takes.

Torch-TensorRT requests that kernel if attention reads the three quantizers directly, and the build then fails
if no kernel fits. Two things get in the way. A model with grouped queries repeats its keys and values after
it has quantized them, and the kernel needs at least 32 keys. So we move the quantizers next to the attention,
and append masked keys. With a single scale, neither step changes how any value is rounded.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from trtquant.backend.ranges import size_range
from trtquant.converters.graph import ATTENTION, MOVES, Editor, arguments, aten, skipping
from trtquant.converters.passes import fusion, modelopt_nodes
from trtquant.ops import library as ops
from trtquant.ops.forms import Forms

NOTE = "trtquant_note"
"""The key in a quantizer node's metadata that holds its note for the report."""
_LEAST_KEYS, _WIDEST_HEAD = 32, 256
_IN_FP8 = "Attention reads this tensor in FP8, and rounds its softmax to FP8 too."
_IN_FLOATS = "Attention reads the rounded values as floats, because FP8 attention {}."


def rewrite(editor: Editor, forms: Forms) -> None:
    masks: dict[Node, Node] = {}
    for node in editor.nodes(ATTENTION):
        operands: list[Any] = list(node.args[:3])
        quantizers = [skipping(operand, MOVES) for operand in operands]
        planned = {quantizer: modelopt_nodes.calibrated_fp8(editor, quantizer) for quantizer in quantizers}
        for quantizer in quantizers:
            if (found := fusion.with_input_scale(quantizer)) and found[0].format == "fp8":
                quantizer.meta[NOTE] = _IN_FLOATS.format("needs scales that are constants of the plan")
        if len(operands) < 3 or not all(planned.values()):
            continue
        if reason := _refusal(node, forms):
            _keep_in_floats(editor, planned, reason)
            continue
        values = [_unquantized(editor, node, operand) for operand in operands]
        if _lacks_keys(node):
            _mask_extra_keys(editor, node, masks)
            values[1:] = [_padded(editor, node, x, [0, 0, 0, _LEAST_KEYS], 0.0) for x in values[1:]]
        for index, (x, quantizer) in enumerate(zip(values, quantizers, strict=True)):
            node.update_arg(index, copy := _applied_to(editor, node, quantizer, x))
            quantizer.meta[NOTE] = copy.meta[NOTE] = _IN_FP8


def _refusal(node: Node, forms: Forms) -> str | None:
    query, _, value = (operand.meta["val"] for operand in node.args[:3])  # type: ignore[union-attr]
    width, step = query.shape[-1], 16 if forms.is_standard else 8
    if query.dtype == torch.float32 or query.ndim != 4:
        return "needs 16-bit inputs with four axes"
    if not isinstance(width, int) or width % step or width > _WIDEST_HEAD or value.shape[-1] != width:
        return f"needs heads of one size, a multiple of {step} up to {_WIDEST_HEAD}"
    if _lacks_keys(node) and arguments(node)["is_causal"]:
        return f"needs {_LEAST_KEYS} keys or more at the smallest input shape"
    return None


def _lacks_keys(node: Node) -> bool:
    return size_range(node.args[1].meta["val"].shape[-2])[0] < _LEAST_KEYS  # type: ignore[union-attr]


def _keep_in_floats(editor: Editor, quantizers: dict[Node, Any], reason: str) -> None:
    """Replaces the quantizers by ``trtquant::quantize``, so Torch-TensorRT requests no FP8 kernel."""
    for node, planned in quantizers.items():
        new = editor.replace(node, editor.call(node, ops.QUANTIZE, node.args[0], None, planned.spec()))
        new.meta[NOTE] = _IN_FLOATS.format(reason)


def _mask_extra_keys(editor: Editor, node: Node, masks: dict[Node, Node]) -> None:
    """Extends the mask to hide the appended keys. Attentions that shared a mask share the new one too."""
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
    """Repeats the reshapes and copies that lead from a quantizer to ``node``, on the quantizer's input."""
    if node.target not in MOVES:
        return node.args[0]
    return _applied_to(editor, before, node, _unquantized(editor, before, node.args[0]))


def _applied_to(editor: Editor, before: Node, node: Node, x: Node) -> Node:
    """A copy of ``node`` that takes ``x`` as its first argument."""
    copy = editor.call(before, node.target, x, *node.args[1:], **node.kwargs)
    copy.meta["nn_module_stack"] = dict(node.meta.get("nn_module_stack", {}))
    return copy
