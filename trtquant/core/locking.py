"""One lock for the process, since tracing, lowering and building patch PyTorch and Torch-TensorRT."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LOCK = threading.RLock()


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """A context manager and decorator. A call from another thread waits until this one is over."""
    with _LOCK:
        yield
