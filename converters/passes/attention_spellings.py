"""Turns each of ATen's fused attention ops into ``scaled_dot_product_attention``.

Which of them a graph holds depends on the device that it was exported on. Calls with sequences of mixed
lengths or a sliding window are refused.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from trtquant.backend.torch_trt import REFUSED
from trtquant.converters.graph import Editor, arguments, aten

_FLASH = (aten._scaled_dot_product_flash_attention.default, aten._flash_attention_forward.default)
# These take [batch, length, heads, size].
_LENGTH_FIRST = (aten._flash_attention_forward.default, aten._efficient_attention_forward.default)
_OPS = (
    *_FLASH,
    aten._efficient_attention_forward.default,
    aten._cudnn_attention_forward.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_fused_attention_overrideable.default,
    aten._scaled_dot_product_attention_math_for_mps.default,
)
_UNSUPPORTED = (
    *("cum_seq_q", "cu_seqlens_q", "seqlen_k", "seqused_k", "block_table", "alibi_slopes", "dropout_mask"),
    *("window_size", "window_size_left", "window_size_right"),
)


def rewrite(editor: Editor) -> None:
    for node in editor.nodes(*_OPS):
        given = arguments(node)
        if all(given.get(name) in (None, -1) for name in _UNSUPPORTED):
            for user in list(node.users):
                if user.target is operator.getitem and user.args[1] == 0:
                    editor.replace(user, _plain(editor, node, given))
        if node.users:
            node.meta[REFUSED] = (
                "TensorRT's attention gives no log-sum-exp, and takes no window or mixed lengths"
            )
        else:
            editor.graph.erase_node(node)


def _plain(editor: Editor, node: Node, given: dict[str, Any]) -> Node:
    def swapped(x: Node) -> Node:
        return editor.call(node, aten.permute.default, x, [0, 2, 1, 3]) if node.target in _LENGTH_FIRST else x

    query, key, value = (swapped(given[name]) for name in ("query", "key", "value"))
    mask = given.get("attn_mask") or given.get("attn_bias") or given.get("bias")
    kind = given.get("custom_mask_type", 0) or (
        given.get("is_causal") and (2 if node.target in _FLASH else 1)
    )
    (_, heads, rows, _), (_, groups, columns, _) = (map(str, x.meta["val"].shape) for x in (query, key))
    # A causal mask of the second kind ends at the last key, and not at the first.
    if kind and (mask is not None or (kind == 2 and rows != columns)):
        mask, kind = _causal_mask(editor, node, query, key, mask, from_last=kind == 2), 0
    options = {"scale": given["scale"], "enable_gqa": heads != groups}
    op = aten.scaled_dot_product_attention.default
    return swapped(editor.call(node, op, query, key, value, mask, given["dropout_p"], bool(kind), **options))


def _causal_mask(
    editor: Editor, node: Node, query: Node, key: Node, bias: Node | None, *, from_last: bool
) -> Node:
    rows, columns = (editor.size(node, x, 2) for x in (query, key))
    everything = editor.call(
        node, aten.ones.default, [rows, columns], dtype=torch.bool, device=query.meta["val"].device
    )
    diagonal: Any = 0
    if from_last:
        is_static = isinstance(rows, int) and isinstance(columns, int)
        diagonal = (
            operator.sub(columns, rows) if is_static else editor.call(node, operator.sub, columns, rows)
        )
    allowed = editor.call(node, aten.tril.default, everything, diagonal)
    return allowed if bias is None else editor.call(node, aten.where.ScalarOther, allowed, bias, -torch.inf)
