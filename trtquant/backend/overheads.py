"""Work that tracing and lowering do by default, and that changes no graph."""

import functools
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from torch._inductor import fx_utils
from torch.fx import config
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from trtquant.backend.torch_trt import torch_tensorrt


@contextmanager
def trimmed() -> Iterator[None]:
    registry = torch_tensorrt.dynamo.conversion.DYNAMO_CONVERTERS
    registry.validate_invariants()
    is_same = functools.partial(fx_utils._is_fake_tensor_same, check_storage=False)
    with ExitStack() as stack:
        for change in (
            patch.object(config, "do_not_emit_stack_traces", True),
            _use_lazy_graph_module(True),  # No Python source after each pass.
            patch.object(registry, "validate_invariants", lambda: None),  # It would run on each look-up.
            # After the passes, a node is traced again if its input's memory has changed. TensorRT sees none.
            patch.object(fx_utils, "_is_fake_tensor_same", is_same),
        ):
            stack.enter_context(change)
        if not gc.get_freeze_count():  # No sweeps of old objects.
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield
