"""TensorRT engines from quantized PyTorch models, as small as their packed weights.

The names in ``__all__``, ``trtquant.testing`` and the statement ``import trtquant.converters`` are the
public interface. Every other submodule is private and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from trtquant.core.errors import TrtQuantError
from trtquant.core.errors import require as _require
from trtquant.core.version import __version__ as __version__

if TYPE_CHECKING:
    from trtquant.accuracy.check import check
    from trtquant.accuracy.result import CheckResult
    from trtquant.api import (
        build,
        compile,
        compile_blocks,
        export_onnx,
        inspect,
        lower,
        prepare,
        set_lora,
        settings,
    )
    from trtquant.checkpoints import load
    from trtquant.compiler.lowered import Lowered
    from trtquant.manifest.report import Report
    from trtquant.readers.registry import WeightParts, register_reader
    from trtquant.runtime.engine import Engine
    from trtquant.runtime.verification import Verification

__all__ = [
    "CheckResult",
    "Engine",
    "Lowered",
    "Report",
    "TrtQuantError",
    "Verification",
    "WeightParts",
    "build",
    "check",
    "compile",
    "compile_blocks",
    "export_onnx",
    "inspect",
    "load",
    "lower",
    "prepare",
    "register_reader",
    "set_lora",
    "settings",
]

_HOMES = {
    "CheckResult": "accuracy.result",
    "Engine": "runtime.engine",
    "Lowered": "compiler.lowered",
    "Report": "manifest.report",
    "Verification": "runtime.verification",
    "WeightParts": "readers.registry",
    "check": "accuracy.check",
    "load": "checkpoints",
    "register_reader": "readers.registry",
}


def __getattr__(name: str) -> object:
    """Importing torch and TensorRT takes seconds, so it waits until a name needs them."""
    if name == "testing":
        return importlib.import_module("trtquant.testing")
    if name not in __all__:
        raise AttributeError(f"module 'trtquant' has no attribute {name!r}")
    return getattr(_require(f"trtquant.{_HOMES.get(name, 'api')}", f"trtquant.{name}", "rtx"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
