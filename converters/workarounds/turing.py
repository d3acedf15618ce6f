"""Keeps float32 matmuls and 3-D convolutions out of an engine for Turing (sm75).

TensorRT-RTX has neither there, but builds both: the engine then fails to start, or returns zeros.
"""

from typing import Any

import torch
from torch.fx import Node

from trtquant import ops
from trtquant.backend.builder import lacks_float32_matmul, no_float32_matmul
from trtquant.converters.graph import Editor, aten, module_path
from trtquant.errors import InputError
from trtquant.target import Target

_MATMULS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "einsum")


def rewrite(editor: Editor, target: Target, settings: Any) -> None:
    if not lacks_float32_matmul(target):
        return
    left_to_pytorch = set(map(str, settings.torch_executed_ops))
    left_to_pytorch |= {name.removeprefix("torch.ops.") for name in left_to_pytorch}
    for node in list(editor.graph.nodes):
        if node.op != "call_function" or editor.is_constant(node) or str(node.target) in left_to_pytorch:
            continue
        place = f"{module_path(node) or 'model'} ({node.target})"
        if _is_float32_product(node):
            if not _is_outer_product(node):
                raise InputError(f"{place}: {no_float32_matmul(target)}")
            editor.replace(node, editor.call(node, aten.mul.Tensor, *node.args))
        elif node.target is aten.convolution.default and node.meta["val"].ndim == 5 and not node.args[6]:
            raise InputError(
                f"{place}: TensorRT-RTX has no 3-D convolution on {target}, and the engine would not run. "
                "Build for a newer GPU, or with standard TensorRT."
            )


def _is_float32_product(node: Node) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    if node.target is not ops.LINEAR and name not in _PRODUCTS and "scaled_dot_product" not in name:
        return False
    return bool(node.all_input_nodes[0].meta["val"].dtype == torch.float32)


def _is_outer_product(node: Node) -> bool:
    """As rotary embeddings have, in float32 even in a float16 model. It sums nothing."""
    if node.target not in _MATMULS:
        return False
    left, right = (operand.meta["val"] for operand in node.args)  # type: ignore[union-attr]
    return min(left.ndim, right.ndim) >= 2 and isinstance(left.shape[-1], int) and left.shape[-1] == 1
