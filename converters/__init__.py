"""Importing this package registers trtquant's converters and lowering pass with Torch-TensorRT.

That import is the public interface; the modules in the package are private.
"""

from trtquant.converters import aten, cache, modelopt_nodes, packed_ops, rewrite, sharing, tied
from trtquant.converters.passes import writes

__all__: list[str] = []

packed_ops.register()
cache.register()
modelopt_nodes.register()
aten.register()
sharing.register()
tied.register()
rewrite.register()
writes.register()
