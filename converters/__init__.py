"""Importing this package registers trtquant's converters and lowering pass with Torch-TensorRT.

That import is the public interface; the modules in the package are private.
"""

from trtquant.converters import cache, modelopt_nodes, packed_ops, plain_ops, rewrite, sharing, slices, tied
from trtquant.converters.passes import writes

__all__: list[str] = []

packed_ops.register()
cache.register()
modelopt_nodes.register()
plain_ops.register()
sharing.register()
slices.register()
tied.register()
rewrite.register()
writes.register()
