"""Handles ``torch.compile(prepared, backend="tensorrt")``, whose graphs take the weights as inputs.

Torch-TensorRT's runtime cannot bind a packed tensor as FP4, INT4 or FP8. So a graph with ``trtquant::`` ops
is built, cached and run as a block is. Any other graph goes to Torch-TensorRT's own backend, ``stock``.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from trtquant.backend.torch_trt import SETTINGS
from trtquant.blocks.cache import PlanCache
from trtquant.blocks.plans import Plans
from trtquant.blocks.runner import Backend
from trtquant.core.errors import InputError
from trtquant.core.target import Target
from trtquant.core.wording import some
from trtquant.ops import library as ops

_ALWAYS_TRUE = ("require_full_compilation", "pass_through_build_failures", "immutable_weights")


def backend(
    stock: Callable[..., Any], /, gm: GraphModule, sample_inputs: Sequence[Any], **kwargs: Any
) -> Any:
    if not any(node.target in ops.QUANTIZED for node in gm.graph.nodes):
        return stock(gm, sample_inputs, **kwargs)
    if (target := Target.present()) is None:
        raise InputError(
            'backend="tensorrt" needs a GPU. Without one, use trtquant.compile_blocks with simulate=True.'
        )
    honoured = SETTINGS | dict.fromkeys(_ALWAYS_TRUE, True)
    options = kwargs.get("options") or {}
    if ignored := [name for name, value in options.items() if (name, value) not in honoured.items()]:
        warnings.warn(
            f"{some(ignored, 4)}: ignored, since trtquant builds this graph as one engine with its own "
            'settings. To use these options, call torch_tensorrt.compile with ir="dynamo".',
            stacklevel=1,
        )
    plans = Plans(target, PlanCache(), simulate=False, self_check=True)
    return Backend(plans, fallback=False, verify=True, advice="")(gm, sample_inputs)
