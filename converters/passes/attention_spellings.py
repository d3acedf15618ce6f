"""Replaces each of ATen's fused attention ops with ``scaled_dot_product_attention``.

Export records a different fused op for each device and kernel, and one op needs only one rule. A call that
has sequences of mixed lengths or a sliding window, or whose log-sum-exp result is used, is refused.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from trtquant.backend.torch_trt import REFUSED
from trtquant.converters.graph import ATTENTION, Editor, arguments, aten

_FLASH = (aten._scaled_dot_product_flash_attention.default, aten._flash_attention_forward.default)
# These ops take [batch, length, heads, head size], with the length before the heads.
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
# The values of ATen's custom_mask_type, which say where a causal mask is aligned.
_FROM_FIRST_KEY, _FROM_LAST_KEY = 1, 2


def rewrite(editor: Editor) -> None:
    for node in editor.nodes(*_OPS):
        given = arguments(node)
        if all(given.get(name) in (None, -1) for name in _UNSUPPORTED):
            for user in list(node.users):
                if user.target is operator.getitem and user.args[1] == 0:
                    editor.replace(user, _standard_attention(editor, node, given))
        if node.users:
            node.meta[REFUSED] = (
                "TensorRT's attention does not return the log-sum-exp, and supports neither a sliding "
                "window nor sequences of mixed lengths"
            )
        else:
            editor.graph.erase_node(node)


def _standard_attention(editor: Editor, node: Node, given: dict[str, Any]) -> Node:
    def swapped(x: Node) -> Node:
        return editor.call(node, aten.permute.default, x, [0, 2, 1, 3]) if node.target in _LENGTH_FIRST else x

    query, key, value = (swapped(given[name]) for name in ("query", "key", "value"))
    mask = given.get("attn_mask") or given.get("attn_bias") or given.get("bias")
    mask_type = given.get("custom_mask_type", 0)
    if not mask_type and given.get("is_causal"):
        mask_type = _FROM_LAST_KEY if node.target in _FLASH else _FROM_FIRST_KEY
    (_, heads, rows, _), (_, groups, columns, _) = (map(str, x.meta["val"].shape) for x in (query, key))
    is_causal, from_last = bool(mask_type), mask_type == _FROM_LAST_KEY
    # The standard op's is_causal aligns the mask with the first key, and cannot be combined with a mask.
    if is_causal and (mask is not None or (from_last and rows != columns)):
        mask, is_causal = _causal_mask(editor, node, query, key, mask, from_last=from_last), False
    options = {"scale": given["scale"], "enable_gqa": heads != groups}
    return swapped(
        editor.call(node, ATTENTION, query, key, value, mask, given["dropout_p"], is_causal, **options)
    )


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
        diagonal = columns - rows if is_static else editor.call(node, operator.sub, columns, rows)
    allowed = editor.call(node, aten.tril.default, everything, diagonal)
    return allowed if bias is None else editor.call(node, aten.where.ScalarOther, allowed, bias, -torch.inf)
