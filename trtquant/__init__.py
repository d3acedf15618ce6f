"""TensorRT engines from quantized PyTorch models, as small as their packed weights.

The names in ``__all__`` and the statement ``import trtquant.converters`` are the public interface.
Every submodule is private and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from trtquant.errors import TrtQuantError
from trtquant.version import __version__ as __version__

if TYPE_CHECKING:
    from trtquant.api import build, compile, inspect, lower, prepare, settings
    from trtquant.engine.engine import Engine
    from trtquant.lowered import Lowered
    from trtquant.report import Report

__all__ = [
    "Engine",
    "Lowered",
    "Report",
    "TrtQuantError",
    "build",
    "compile",
    "inspect",
    "lower",
    "prepare",
    "settings",
]

_CLASS_HOMES = {"Engine": "engine.engine", "Lowered": "lowered", "Report": "report"}


def __getattr__(name: str) -> object:
    """Importing torch and TensorRT takes seconds, so it waits until a name needs them."""
    if name not in __all__:
        raise AttributeError(f"module 'trtquant' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtquant.{_CLASS_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
