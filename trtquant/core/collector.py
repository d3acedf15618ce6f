"""Keeps the garbage collector from scanning the libraries' objects while trtquant makes many of its own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def only_new_garbage() -> Iterator[None]:
    """With PyTorch and a few libraries imported, each full collection would take about half a second."""
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
