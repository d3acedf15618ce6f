"""Work that tracing and lowering do by default, and that changes no graph."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.fx import config
from torch.fx._lazy_graph_module import _use_lazy_graph_module


@contextmanager
def trimmed() -> Iterator[None]:
    """No stack trace for each node, no Python source after each pass, and no sweeps of old objects."""
    with ExitStack() as stack:
        stack.callback(setattr, config, "do_not_emit_stack_traces", config.do_not_emit_stack_traces)
        config.do_not_emit_stack_traces = True
        stack.enter_context(_use_lazy_graph_module(True))
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        yield
