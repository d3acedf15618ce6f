"""Spells out comfy-kitchen's fused ops, which have no converter, with that library's own PyTorch versions."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule
from torch.nn import functional

_ROPES = [
    f"{kind}_rope{half}{one}"
    for kind in ("apply", "rms")
    for half in ("", "_split_half")
    for one in ("", "1")
]
_OPS = frozenset((*_ROPES, *(f"{name}_" for name in _ROPES), "adaln", "rms_adaln"))
_EAGER, _ACTIVATIONS = "comfy_kitchen.backends.eager", "comfy_kitchen.backends._activations"


def spell_out(module: GraphModule) -> None:
    """For a graph from Dynamo, whose nodes may call any function. Export then traces those."""
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload | OpOverloadPacket):
            library, name, *_ = str(node.target).split(".")
            if library == "comfy_kitchen" and name in _OPS:
                node.target = _in_pytorch(name)
    module.recompile()


@functools.cache
def _in_pytorch(name: str) -> Callable[..., Any]:
    """The library's versions that work in place look at addresses, which a traced tensor lacks."""
    function = getattr(sys.modules[_EAGER], name.removesuffix("_"))

    def op(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        if not name.endswith("_"):
            return results
        for x, y in zip(args, results if isinstance(results, tuple) else (results,), strict=False):
            x.copy_(y)
        return None

    op.__name__ = op.__qualname__ = name
    return op


def linear_input_act(
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    """``QuantizedTensor``'s method of this name, for a weight that stands for such a tensor."""
    steps = sys.modules[_ACTIVATIONS]
    x = steps.apply_input_act(x, input_act, input_act_weight, input_act_eps)
    result: Tensor = steps.apply_residual(functional.linear(x, weight, bias), residual, residual_scale)
    return result
