"""Traces a function with Dynamo, under settings with which its guards miss nothing and its sizes are dynamic.

``torch.compile`` takes these settings only from the global configuration. Changing that around every call
would cost more than checking the guards does, so this file changes it only while Dynamo traces.
"""

import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.hooks import Hooks
from torch._dynamo.variables import SliceVariable
from torch._dynamo.variables.base import NO_SUCH_SUBOBJ
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shape_config

from trtquant.backend.dynamo_guards import complete_guards
from trtquant.core.locking import one_at_a_time

Backend = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
TRACE_LIMIT = 4096
"""How often one function may be traced. A block is traced again for each index that it has in a KV cache."""
TRACE_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)

_SETTINGS = {
    "assume_static_by_default": False,
    "specialize_int": False,
    "specialize_float": True,
    # By default, Dynamo notices neither a new hook nor an assignment to a parameter's ``data``.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "force_parameter_static_shapes": True,
    "force_nn_module_property_static_shapes": True,
    "recompile_limit": TRACE_LIMIT,
    "accumulated_recompile_limit": TRACE_LIMIT,
    "record_runtime_overhead": False,
    # With dynamic sizes, storing a result costs more than computing it, and a block repeats few of its ops.
    "fake_tensor_cache_enabled": False,
}
_DYNAMIC = "trtquant_dynamic"


def dynamic_name(name: str) -> str:
    """A name under which a module's integer, or the first axis of its buffer, is traced as dynamic.

    Dynamo ignores ``mark_dynamic`` on a buffer, and a mark would not survive ``.half()`` anyway.
    """
    return f"{_DYNAMIC}_{name}"


def has_dynamic_name(placeholder: Node) -> bool:
    return _DYNAMIC in placeholder.name


class _Converter(convert_frame.ConvertFrameAssert):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with (
            one_at_a_time(),
            complete_guards(),
            torch._dynamo.config.patch(_SETTINGS),
            torch.compiler.config.patch(dynamic_sources=f".*{_DYNAMIC}_.*:0"),  # type: ignore[attr-defined]
            # With duck shapes, two sizes that happen to be equal in the first call would have to stay equal.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            # Otherwise even ``some_slice is None`` would fix the slice's bounds at their present values.
            patch.object(SliceVariable, "get_real_python_backed_value", lambda _: NO_SUCH_SUBOBJ),
        ):
            return super().__call__(*args, **kwargs)


def traced(function: Callable[..., Any], backend: Backend, owner: object) -> Callable[..., Any]:
    """Like ``torch.compile(function, fullgraph=True, backend=backend)``. The traces are freed with ``owner``.

    Dynamo stores and counts traces for each code object, so the function gets a copy of its own.
    """
    own = FunctionType(function.__code__.replace(), dict(function.__globals__), function.__name__)
    weakref.finalize(owner, reset_code, own.__code__).atexit = False
    compile = eval_frame._optimize_catch_errors(_Converter(backend), Hooks(), fullgraph=True)
    compiled: Callable[..., Any] = compile(own)
    return compiled
