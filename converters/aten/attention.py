"""TensorRT's attention layer. Torch-TensorRT's converter would align a causal mask with the last key."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trtquant.backend.context import softmax_scale
from trtquant.backend.torch_trt import IS_RTX, trt
from trtquant.converters.attention import MOVES
from trtquant.converters.graph import aten, skipping
from trtquant.converters.net import ITensor, Net


def _attention(
    net: Net, node: Node, query: Any, key: Any, value: Any, mask: Any, dropout: float, causal: bool
) -> ITensor:
    query, key, value = (
        _with_known_sizes(net, x, given) for x, given in zip((query, key, value), node.args, strict=False)
    )
    dtype = node.meta["val"].dtype
    if IS_RTX and _would_crash_the_builder(node):
        query, key, value = map(net.barrier, (query, key, value))
    scale: Any = node.kwargs["scale"] or query.shape[-1] ** -0.5
    if scale != 1:  # The layer does not scale its scores.
        query = net.multiply(query, net.tensor(torch.full((1, 1, 1, 1), scale, dtype=dtype)))
    options = {} if mask is None else {"mask": net.tensor(mask)}
    if (step := softmax_scale(node)) is not None:
        options["normalization_quantize_to_type"] = trt.DataType.FP8
        options["normalization_quantize_scale"] = net.tensor(torch.tensor(step, dtype=dtype))
    kind = trt.CausalMaskKind.UPPER_LEFT if causal else trt.CausalMaskKind.NONE
    # With a softmax in FP8 there must be a fused kernel. Otherwise the builder may fall back on plain layers.
    return net.add(
        "attention_v2",
        query,
        key,
        value,
        trt.AttentionNormalizationOp.SOFTMAX,
        kind,
        decomposable=step is None,
        **options,
    )


def _would_crash_the_builder(node: Node) -> bool:
    """It moves a cast to float32, or a product that queries and keys share, into the layer."""
    query, key = (skipping(x, MOVES) for x in node.args[:2])
    is_shared_product = query is key and query.target in (aten.mul.Tensor, aten.div.Tensor)
    return bool(node.meta["val"].dtype == torch.float32 or is_shared_product)


def _with_known_sizes(net: Net, x: Any, given: Any) -> ITensor:
    """The layer needs the count and size of the heads, which TensorRT can lose track of."""
    x, sizes = net.tensor(x), given.meta["val"].shape
    if all(known != -1 or not isinstance(size, int) for known, size in zip(x.shape, sizes, strict=True)):
        return x
    return net.add("shuffle", x, reshape_dims=tuple(size if isinstance(size, int) else 0 for size in sizes))


CONVERTERS: dict[object, Callable[..., Any]] = {aten.scaled_dot_product_attention.default: _attention}
