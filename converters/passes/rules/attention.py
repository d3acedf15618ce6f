"""Rewrites attention of any rank for TensorRT's layer, which takes ``[batch, heads, length, head size]``."""

import math
from typing import Any

import torch
from torch import Tensor

from trtquant.converters.passes.rules.registry import aten, emit, require, rule
from trtquant.converters.passes.rules.scalars import as_tensor, wide
from trtquant.converters.passes.rules.shapes import is_static, same, with_rank


@rule(aten.scaled_dot_product_attention)
def _attention(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: Any,
    grouped: bool,
) -> Tensor:
    require(dropout == 0, "it has dropout, which is for training. Call model.eval() first")
    if same(key.shape[-2], 0):
        return torch.zeros(out.shape)
    if causal and mask is not None:
        allowed = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
        mask = mask & allowed if mask.dtype == torch.bool else mask.masked_fill(~allowed, -math.inf)
        causal = False
    width, (*batch, heads) = query.shape[-1], out.shape[:-2] or (1,)
    if not is_static(heads) or (grouped and not is_static(key.shape[-3])):
        # TensorRT needs a static number of heads, so dynamic heads move into the batch. This also covers rank
        # 3, where the axis in the position of the heads is really a batch.
        key, value = (_with_heads(x, heads) if grouped else x for x in (key, value))
        query, key, value = (x.unsqueeze(-3) for x in (query, key, value))
        mask = None if mask is None else torch.atleast_2d(mask).unsqueeze(-3)
        batch, heads, grouped = [*batch, heads], 1, False
    if scale is None and not is_static(width):
        scale = as_tensor(width, torch.float32).rsqrt()
    # TensorRT needs one head size for all three inputs. Padding with zeros changes no dot product.
    if not same(width, value.shape[-1]):
        widest, scale = torch.sym_max(width, value.shape[-1]), width**-0.5 if scale is None else scale
        query, key, value = (torch.constant_pad_nd(x, [0, widest - x.shape[-1]]) for x in (query, key, value))
    query = _four_axes(query, batch, heads)
    groups = key.shape[-3] if grouped and same(key.shape[-3], value.shape[-3]) else heads
    key, value = (_four_axes(x, batch, groups) for x in (key, value))
    # A 16-bit dtype might not hold the mask's values, so the attention runs in float32.
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        query, key, value = map(wide, (query, key, value))
    if scale is not None and not (isinstance(scale, float) and scale > 0):
        query, scale = query * scale, 1.0
    has_key = None
    if mask is not None:
        mask, has_key = _without_empty_rows(mask if mask.dtype == torch.bool else mask.to(query.dtype))
        mask, has_key = (_four_axes(x, batch, None) for x in (mask, has_key))
    y = emit(
        aten.scaled_dot_product_attention.default,
        *(query, key, value, mask, 0.0, causal),
        scale=scale,
        enable_gqa=not same(groups, heads),
        shape=[*query.shape[:-1], value.shape[-1]],
    )
    y = y.narrow(-1, 0, out.shape[-1])
    return (y if has_key is None else torch.where(has_key, y, 0)).reshape(out.shape)


def _four_axes(x: Tensor, batch: list[Any], heads: Any) -> Tensor:
    """Flattens the batch axes into one. ``heads`` is None for a mask, which the layer broadcasts itself."""
    x = with_rank(x, len(batch) + 3)
    x = x if heads is None else _with_heads(x, heads)
    if heads is not None or (len(batch) > 1 and not all(same(size, 1) for size in x.shape[:-3])):
        x = x.expand(*batch, *x.shape[-3:])
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


def _with_heads(x: Tensor, heads: Any) -> Tensor:
    """Repeats each head consecutively until there are ``heads`` of them, as grouped-query attention does."""
    if same(x.shape[-3], heads):
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


def _without_empty_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Unmasks each row in which every key is masked. Also returns which rows had at least one key.

    A padded batch has fully masked rows. PyTorch returns zeros for them, while TensorRT does not document its
    result, so the caller writes the zeros itself.
    """
    mask = torch.atleast_1d(mask)
    if mask.dtype == torch.bool:
        has_key = mask.any(-1, keepdim=True)
        return mask | ~has_key, has_key
    has_key = mask.amax(-1, keepdim=True) > -math.inf
    return torch.where(has_key, mask, 0), has_key
