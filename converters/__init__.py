"""Importing this package registers trtquant's converters and lowering pass with Torch-TensorRT.

That import is the public interface; the modules in the package are private.
"""

import pkgutil
from typing import Any

from trtquant.backend import entry_points
from trtquant.converters import aten
from trtquant.converters.aten import kv_cache
from trtquant.converters.lowerings import op_converters
from trtquant.converters.passes import in_place_writes, modelopt_nodes, rewrite
from trtquant.converters.workarounds import kernel_sharing, tied_embedding

__all__: list[str] = []


def _hook(name: str) -> entry_points.Hook:
    """The hook is imported on its first call, because its own module imports this package."""

    def call(*args: Any, **options: Any) -> Any:
        return pkgutil.resolve_name(f"trtquant.{name}")(*args, **options)

    return call


entry_points.install(
    trace=_hook("compiler.stock_entry_point:trace"),
    compile=_hook("compiler.stock_entry_point:compile"),
    backend=_hook("blocks.torch_compile:backend"),
)
op_converters.register()
kv_cache.register()
modelopt_nodes.register()
aten.register()
kernel_sharing.register()
tied_embedding.register()
rewrite.register()
in_place_writes.register()
