"""Rules that rewrite PyTorch's ops as the few calls that are one TensorRT layer each.

An op with no rule here goes through PyTorch's own decomposition, whose steps meet these rules again.
Importing this package fills ``registry.RULES``.
"""

from trtquant.converters.passes.rules import (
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

__all__ = [
    "attention",
    "functions",
    "indexing",
    "movement",
    "norms",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "resizing",
]
