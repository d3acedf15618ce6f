"""Makes a model exportable whose own code quantizes its inputs with comfy-kitchen's ``from_float``.

Export cannot trace that call, which builds a tensor subclass and branches on the input's size. So while the
prepared model's forward runs, and only in its thread, ``from_float`` calls ``trtquant::quantize`` instead.
"""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from trtquant.core.errors import about
from trtquant.core.target import Target
from trtquant.ops import library as ops
from trtquant.ops.planning import PlannedActivation
from trtquant.readers import comfy_kitchen

_lock = threading.Lock()
_running: dict[int, list[tuple[str, Target]]] = {}
"""For each thread, the name and target of each intercepting module whose forward is running."""
_library_method: list[Any] = []


def intercept(module: nn.Module, name: str, target: Target) -> None:
    """Gives the module a subclass whose forward patches ``from_float`` while it runs."""
    vars(module)["_trtquant_place"] = name, target
    cls: Any = type(module)
    if not hasattr(cls.forward, "_intercepts"):
        object.__setattr__(module, "__class__", _intercepting(cls))


@functools.cache
def _intercepting(base: Any) -> type:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _patched(*self._trtquant_place):
            return base.forward(self, *args, **kwargs)

    vars(forward)["_intercepts"] = True
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (base,), {"forward": forward, **names})


@contextmanager
def _patched(name: str, target: Target) -> Iterator[None]:
    tensor_class, thread = sys.modules["comfy_kitchen.tensor.base"].QuantizedTensor, threading.get_ident()
    with _lock:
        if not _running:
            _library_method[:] = [vars(tensor_class)["from_float"]]
            tensor_class.from_float = classmethod(_from_float)
        _running.setdefault(thread, []).append((name, target))
    try:
        yield
    finally:
        with _lock:
            _running[thread].pop()
            if not _running[thread]:
                del _running[thread]
            if not _running:
                tensor_class.from_float = _library_method[0]


def _from_float(cls: type, /, tensor: Tensor, layout_cls: str, **options: Any) -> Any:
    if threading.get_ident() not in _running:
        return _library_method[0].__func__(cls, tensor, layout_cls, **options)
    name, target = _running[threading.get_ident()][-1]
    with about(name):
        activation = comfy_kitchen.activation(layout_cls, options)
        scale = comfy_kitchen.scale_tensor(activation, options.get("scale"), tensor)
    result = ops.QUANTIZE(
        tensor, scale, PlannedActivation(f"{name}.input", comfy_kitchen.SOURCE, activation, target).spec()
    )
    # Tensor's own dequantize() would make it float32.
    result.dequantize = functools.partial(Tensor.detach, result.detach())
    return result
