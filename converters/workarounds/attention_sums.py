"""Keeps the builder from crashing where the results of two attentions are added. Seen in TensorRT-RTX 1.6.1.

A model that attends to a prompt and to an image has such a sum. It builds only if a no-op layer follows each
attention, and if the second attention depends on the result of the first. To make it depend, we replace its
query by ``max(query, min(query, first result))``, which always equals the query.
"""

from torch.fx import Node

from trtquant.converters.graph import ATTENTION, MOVES, Editor, aten, skipping

_BETWEEN = (*MOVES, aten._to_copy.default, aten.mul.Tensor)


def separate(editor: Editor) -> None:
    for node in editor.nodes(aten.add.Tensor):
        results = [skipping(operand, _BETWEEN) for operand in node.args[:2]]
        if any(getattr(x, "target", None) is not ATTENTION for x in results) or results[0] is results[1]:
            continue
        first, second = sorted(results)
        query = second.all_input_nodes[0]
        if _shape_and_type(first) == _shape_and_type(query):
            least = editor.call(second, aten.minimum.default, query, first)
            second.update_arg(0, editor.call(second, aten.maximum.default, query, least))
        for result in results:
            users = list(result.users)
            no_op = editor.call(result.next, aten.leaky_relu.default, result, 1.0)
            for user in users:
                user.replace_input_with(result, no_op)


def _shape_and_type(node: Node) -> str:
    """As text, because comparing symbolic sizes directly would add guards."""
    return str((node.meta["val"].shape, node.meta["val"].dtype))
