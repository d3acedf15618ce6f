"""Replaces ``torch.empty`` and the related factories with ones that return zeros.

Otherwise a constant that is folded from an empty tensor would put this process's stale memory into the plan.
"""

from typing import Any

from trtquant.converters.graph import Editor, aten

# For each op, the op that replaces it and the number of positional arguments to pass on.
ZEROS: dict[object, tuple[Any, int]] = {
    aten.empty.memory_format: (aten.zeros.default, 1),
    aten.empty_strided.default: (aten.zeros.default, 1),
    aten.empty_permuted.default: (aten.zeros.default, 1),
    aten.empty_like.default: (aten.zeros_like.default, 1),
    aten.new_empty.default: (aten.new_zeros.default, 2),
    aten.new_empty_strided.default: (aten.new_zeros.default, 2),
}


def as_zeros(op: object, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    zeros, count = ZEROS[op]
    return zeros, args[:count], {key: value for key, value in kwargs.items() if key != "memory_format"}


def rewrite(editor: Editor) -> None:
    for node in editor.nodes(*ZEROS):
        node.target, node.args, node.kwargs = as_zeros(node.target, node.args, node.kwargs)
