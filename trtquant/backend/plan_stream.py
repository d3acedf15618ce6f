"""The call of TensorRT's builder. It needs only the bindings, so the builder's own process uses it too."""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def build(trt: ModuleType, builder: Any, network: Any, config: Any, write: Callable[[bytes], int]) -> bool:
    """Passes the plan to ``write`` in pieces, and returns whether it was built."""
    failures: list[BaseException] = []

    class Writer(trt.IStreamWriter):  # type: ignore[name-defined,misc]
        def write(self, data: bytes) -> int:
            try:
                return write(data)
            except BaseException as error:  # A Python exception must not unwind through TensorRT's C++ code.
                failures.append(error)
                return -1

    is_built = builder.build_serialized_network_to_stream(network, config, Writer())
    if failures:
        raise failures[0]
    return bool(is_built)
