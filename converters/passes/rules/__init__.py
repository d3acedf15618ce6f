"""Rules that rewrite PyTorch's ops as a small set of calls, each of which is one TensorRT layer.

An op with no rule goes through PyTorch's own decomposition, and the rules then apply to the ops in that.
Importing this package fills ``registry.RULES``. registry.py says how to write a rule.
"""

from trtquant.converters.passes.rules import (  # noqa: F401
    attention,
    functions,
    indexing,
    movement,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
    resizing,
)
