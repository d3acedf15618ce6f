"""Changes a graph's inputs and results to dtypes that TensorRT has, such as float64 to float32.

The engine's ``Signature`` converts them on each call, so the caller still uses the model's own dtypes.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtquant.backend.operands import operand_of
from trtquant.converters.graph import Editor, aten
from trtquant.manifest.signature import CARRIERS, dtype_name, to_carrier


def rewrite(module: GraphModule) -> list[torch.dtype | None]:
    """Returns the original dtype of each result, or None for a result whose dtype has not changed."""
    editor, output = Editor(module), module.graph.output_node()
    inputs = module.graph.find_nodes(op="placeholder")
    for node in filter(_carried_type, inputs):
        value, users, first = node.meta["val"], list(node.users), inputs[-1].next
        with editor.fake_mode:
            node.meta["val"] = to_carrier(value)
        node.meta.pop("tensor_meta", None)
        restored = editor.call(first, aten.view_as_complex.default, node) if value.is_complex() else node
        restored = editor.cast(first, restored, value.dtype)
        for user in users:
            user.replace_input_with(node, restored)

    def carried(node: Any) -> Any:
        if (dtype := _carried_type(node)) is None:
            return node
        node = editor.call(output, aten.view_as_real.default, node) if dtype.is_complex else node
        return editor.cast(output, node, getattr(torch, CARRIERS[dtype_name(dtype)]))

    results = pytree.tree_leaves(output.args[0])
    output.args = (tuple(map(carried, results)),)
    return list(map(_carried_type, results))


def _carried_type(node: Any) -> torch.dtype | None:
    is_value = isinstance(node, Node) and operand_of(node) is None
    dtype = getattr(node.meta.get("val"), "dtype", None) if is_value else None
    return dtype if dtype is not None and dtype_name(dtype) in CARRIERS else None
