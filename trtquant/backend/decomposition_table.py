"""The decompositions that a quantized graph gets in place of Torch-TensorRT's, several of which are wrong.

Ours only take composite ops apart as PyTorch itself does, and give the views one spelling. So the graph that
they leave still computes what the model computes, and the self-check can take it as the reference.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._export.utils import _get_decomp_for_cia
from torch.fx import GraphModule

from trtquant.backend.torch_trt import run_before_decomposition, torch_tensorrt

aten = torch.ops.aten
dynamo = torch_tensorrt.dynamo
_VIEWS = {aten.t, aten.transpose, aten.view, aten._unsafe_view, aten.alias, aten.detach, aten.lift_fresh_copy}
_IS_QUANTIZED = ContextVar("is_quantized", default=False)


def table(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Takes the arguments of Torch-TensorRT's ``get_decompositions``."""
    chosen = {}
    for op, function in dynamo.lowering.get_decompositions(*args, **kwargs).items():
        library = getattr(function, "__module__", "torch").partition(".")[0]
        is_users_own = library not in ("torch", "torch_tensorrt", "functools")
        if is_users_own or op.overloadpacket in _VIEWS or op is aten.scaled_dot_product_attention.default:
            chosen[op] = function
        elif op._can_decompose() and "upsample" not in op.name():  # Those pick other pixels than eager.
            chosen[op] = _get_decomp_for_cia(op)
    return chosen


def use_for(is_quantized: Callable[[GraphModule], bool]) -> None:
    """In ``torch_tensorrt.compile``, which asks for its table right after its early passes."""

    def note_if_quantized(module: GraphModule, settings: Any) -> GraphModule:
        _IS_QUANTIZED.set(is_quantized(module))
        return module

    def get_decompositions(*args: Any, **kwargs: Any) -> Any:
        return (table if _IS_QUANTIZED.get() else dynamo.lowering.get_decompositions)(*args, **kwargs)

    run_before_decomposition(note_if_quantized)
    dynamo._compiler.get_decompositions = get_decompositions
