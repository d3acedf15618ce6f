"""Keeps float32 matmuls and 3-D convolutions out of an engine for Turing (sm75).

TensorRT-RTX supports neither on that GPU, but its builder accepts both (seen in 1.6.1). The engine would then
fail to start or return zeros, so we refuse such a model.
"""

from typing import Any

import torch
from torch.fx import Node

from trtquant.backend.builder import lacks_float32_matmul, no_float32_matmul
from trtquant.backend.context import module_path
from trtquant.backend.torch_trt import is_left_to_pytorch
from trtquant.converters.graph import Editor, aten
from trtquant.core.errors import InputError
from trtquant.core.target import Target
from trtquant.ops import library as ops

_MATMULS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "einsum")


def rewrite(editor: Editor, target: Target, settings: Any) -> None:
    if not lacks_float32_matmul(target):
        return
    for node in list(editor.graph.nodes):
        if node.op != "call_function" or editor.is_constant(node) or is_left_to_pytorch(node, settings):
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
    """An outer product sums nothing, so a multiplication can replace it.

    Rotary embeddings have one, and compute it in float32 even in a float16 model.
    """
    if node.target not in _MATMULS:
        return False
    left, right = (operand.meta["val"] for operand in node.args)  # type: ignore[union-attr]
    return min(left.ndim, right.ndim) >= 2 and isinstance(left.shape[-1], int) and left.shape[-1] == 1
