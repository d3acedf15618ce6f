"""Lets a quantized float input meet an integer weight in one matmul. Seen in TensorRT-RTX 1.6.1.

The builder tries to fuse the input's dequantize layer (FP8, FP4 or MX) with the weight's (INT4 or INT8), and
the build fails because the two types differ.
"""

import torch

from trtquant.converters.net import ITensor, Net


def as_plain_floats(net: Net, rows: ITensor) -> ITensor:
    """The no-op layer hides a block dequantize, and the multiplication by ones hides any other kind."""
    ones = net.floats_as(torch.ones(rows.shape[1]), rows.dtype, 1, rows.shape[1])
    return net.multiply(net.no_op(rows), ones)
