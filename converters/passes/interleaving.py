"""Rewrites ``out[..., 0::2] = a; out[..., 1::2] = b`` as a stack and a reshape.

Rotary embeddings are often written this way, as in Wan. The general rule for strided writes gives the same
values, but it needs a gather and a select over the whole tensor for each of the two writes.
"""

from typing import Any

from torch.fx import Node

from trtquant.converters.graph import Editor, aten


def rewrite(editor: Editor) -> None:
    for odd in editor.nodes(aten.slice_scatter.default):
        even: Any = odd.args[0]
        axis = _alternate_axis(odd, 1)
        if axis is None or even.target is not aten.slice_scatter.default or _alternate_axis(even, 0) != axis:
            continue
        halves = [_written(editor, odd, node.args[1]) for node in (even, odd)]
        pairs = [editor.call(odd, aten.unsqueeze.default, half, axis + 1) for half in halves]
        stacked = editor.call(odd, aten.cat.default, pairs, axis + 1)
        sizes = editor.sizes(odd, halves[0], odd)
        editor.replace(odd, editor.call(odd, aten.reshape.default, stacked, sizes))


def _alternate_axis(node: Node, first: int) -> int | None:
    """The axis along which the node writes ``first::2``, if it does and that size is static and even."""
    args: Any = node.args
    if len(args) != 6 or node.kwargs:
        return None
    axis, start, end, step = args[2:]
    size = node.meta["val"].shape[axis]
    if not isinstance(size, int) or size % 2 or any(isinstance(bound, Node) for bound in (start, end)):
        return None
    return axis % node.meta["val"].ndim if range(size)[start:end:step] == range(first, size, 2) else None


def _written(editor: Editor, before: Node, values: Any) -> Any:
    """The values that are written. Export wraps them in a ``copy`` op, which here is only a cast."""
    if values.target is not aten.copy.default:
        return values
    like, source = values.meta["val"], values.args[1]
    is_whole = str(source.meta["val"].shape) == str(like.shape)
    return editor.cast(before, source, like.dtype) if is_whole else values
