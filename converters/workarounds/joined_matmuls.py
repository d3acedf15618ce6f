"""Keeps scratch memory to one dequantized weight at a time. Seen in TensorRT-RTX 1.6.1.

The builder joins all matmuls that read the same tensor into one. If their weights are dequantized on every
run, it then needs scratch memory for all of them at once. So each such layer reads its own copy of the input.
``fusion.share_inputs`` runs first, so that inputs which the builder would find equal are one tensor here too.
"""

from trtquant.converters.net import ITensor, Net

_LONGEST_CHAIN = 6


def own_copy(net: Net, x: ITensor) -> ITensor:
    """The first caller gets ``x`` itself, and each later one gets a copy of the previous caller's tensor.

    Most copies are no-op layers, which share a kernel. The builder's memory doubles with each no-op layer in
    a row, so a real copy ends the chain every few layers.
    """
    copies: list[ITensor] = net.once(x, "copies", list)
    link = net.no_op if len(copies) % _LONGEST_CHAIN else net.copy
    copies.append(link(copies[-1]) if copies else x)
    return copies[-1]
