"""Turns off work that tracing and lowering do by default, and that has no effect on the graph."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from torch._inductor import fx_utils
from torch.fx import config
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from trtquant.backend.torch_trt import torch_tensorrt
from trtquant.core.collector import only_new_garbage


@contextmanager
def trimmed() -> Iterator[None]:
    registry = torch_tensorrt.dynamo.conversion.DYNAMO_CONVERTERS
    registry.validate_invariants()
    is_same = functools.partial(fx_utils._is_fake_tensor_same, check_storage=False)
    with (
        patch.object(config, "do_not_emit_stack_traces", True),
        _use_lazy_graph_module(True),  # Do not generate Python source after each pass.
        patch.object(registry, "validate_invariants", lambda: None),  # It would run again on every lookup.
        # After the passes, a node would be traced again if the storage of its input has changed. That makes
        # no difference to TensorRT.
        patch.object(fx_utils, "_is_fake_tensor_same", is_same),
        only_new_garbage(),
    ):
        yield
