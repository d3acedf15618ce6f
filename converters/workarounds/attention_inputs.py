"""Keeps the builder from crashing on the ops just ahead of an attention layer. Seen in TensorRT-RTX 1.6.1.

The builder tries to move two kinds of op into the attention kernel, and crashes: a cast to float32, and a
multiplication or division whose result is both the queries and the keys. A no-op layer on each input
prevents the move.
"""

import torch
from torch.fx import Node

from trtquant.backend.torch_trt import IS_RTX
from trtquant.converters.graph import MOVES, aten, skipping


def need_no_op(attention: Node) -> bool:
    query, key = (skipping(x, MOVES) for x in attention.args[:2])
    is_shared_product = query is key and query.target in (aten.mul.Tensor, aten.div.Tensor)
    return IS_RTX and (attention.meta["val"].dtype == torch.float32 or is_shared_product)
