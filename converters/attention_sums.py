"""Keeps the builder from joining two attentions whose results are added, as with a prompt and a picture.

TensorRT-RTX 1.6 crashes on such a sum, unless a layer that changes no value follows each, and the second must
wait for the first. So its query becomes ``max(query, min(query, first result))``, which is the query.
"""

from typing import Any

from torch.fx import Node

from trtquant.converters.attention import ATTENTION, MOVES
from trtquant.converters.graph import Editor, aten, skipping

_BETWEEN = (*MOVES, aten._to_copy.default, aten.mul.Tensor)


def separate(editor: Editor) -> None:
    for node in editor.nodes(aten.add.Tensor):
        results = [skipping(operand, _BETWEEN) for operand in node.args[:2]]
        if not all(map(_is_attention, results)) or results[0] is results[1]:
            continue
        first, second = sorted(results)
        query = second.args[0]
        is_alike = len({str((x.meta["val"].shape, x.meta["val"].dtype)) for x in (first, query)}) == 1
        if is_alike:
            least = editor.call(second, aten.minimum.default, query, first)
            second.update_arg(0, editor.call(second, aten.maximum.default, query, least))
        for result in results:
            users = list(result.users)
            barrier = editor.call(result.next, aten.leaky_relu.default, result, 1.0)
            for user in users:
                user.replace_input_with(result, barrier)


def _is_attention(node: Any) -> bool:
    return isinstance(node, Node) and node.target is ATTENTION
