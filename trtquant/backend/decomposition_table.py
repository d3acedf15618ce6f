"""The decompositions that a quantized graph gets in place of Torch-TensorRT's, several of which are wrong.

This table only decomposes composite ops as PyTorch itself does, and reduces the view ops to one form. So the
decomposed graph still computes what the model computes, and the self-check can use it as its reference.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._export.utils import _get_decomp_for_cia
from torch.fx import GraphModule
from torch.nn.functional import linear

from trtquant.backend.torch_trt import run_before_decomposition, torch_tensorrt

aten = torch.ops.aten
dynamo = torch_tensorrt.dynamo
_VIEWS = {aten.t, aten.transpose, aten.view, aten._unsafe_view, aten.alias, aten.detach, aten.lift_fresh_copy}
_USES_OUR_TABLE = ContextVar("uses_our_table", default=False)


def _cast_first(op: Any) -> Callable[..., Tensor]:
    def decomposed(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        return op(x if dtype is None else x.to(dtype), dim, False)

    return decomposed


def _lstm_cell(
    x: Tensor, state: list[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    enter, forget, new, out = (linear(state[0], w_hh, b_hh) + linear(x, w_ih, b_ih)).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return out.sigmoid() * cell.tanh(), cell


def _gru_cell(
    x: Tensor, state: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
    given, kept = linear(x, w_ih, b_ih).chunk(3, 1), linear(state, w_hh, b_hh).chunk(3, 1)
    new = (given[2] + kept[2] * (kept[0] + given[0]).sigmoid()).tanh()
    return (state - new) * (kept[1] + given[1]).sigmoid() + new


# On a GPU, PyTorch turns these into calls that only CUDA has a kernel for, so the self-check could not run
# them. The two cells would also have no converter.
_AS_ON_A_CPU: dict[Any, Callable[..., Any]] = {
    aten.softmax.int: _cast_first(aten._softmax.default),
    aten.log_softmax.int: _cast_first(aten._log_softmax.default),
    aten.lstm_cell.default: _lstm_cell,
    aten.gru_cell.default: _gru_cell,
}


def table(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Takes the same arguments as Torch-TensorRT's ``get_decompositions``."""
    chosen = {}
    for op, function in dynamo.lowering.get_decompositions(*args, **kwargs).items():
        library = getattr(function, "__module__", "torch").partition(".")[0]
        is_users_own = library not in ("torch", "torch_tensorrt", "functools")
        if is_users_own or op.overloadpacket in _VIEWS or op is aten.scaled_dot_product_attention.default:
            chosen[op] = function
        elif op in _AS_ON_A_CPU:
            chosen[op] = _AS_ON_A_CPU[op]
        # The decompositions of upsampling pick other pixels than eager mode does.
        elif op._can_decompose() and "upsample" not in op.name():
            chosen[op] = _get_decomp_for_cia(op)
    return chosen


def use_for(is_ours: Callable[[GraphModule, Any], bool]) -> None:
    """Makes ``torch_tensorrt.compile`` use this table for each graph that ``is_ours`` accepts.

    ``get_decompositions`` is not given the graph. But it is called right after the pre-lowering passes, so
    one of those records the answer.
    """

    def note_if_ours(module: GraphModule, settings: Any) -> GraphModule:
        _USES_OUR_TABLE.set(is_ours(module, settings))
        return module

    def get_decompositions(*args: Any, **kwargs: Any) -> Any:
        return (table if _USES_OUR_TABLE.get() else dynamo.lowering.get_decompositions)(*args, **kwargs)

    run_before_decomposition(note_if_ours)
    dynamo._compiler.get_decompositions = get_decompositions
