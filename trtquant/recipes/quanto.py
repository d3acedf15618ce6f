"""Applies optimum-quanto's recipes."""

from typing import Any

from torch import nn

from trtquant.core.quanto_kernels import without_compiling


def quantize_layer(quanto: Any, setting: str, dense: nn.Linear) -> nn.Module:
    holder = nn.Sequential(dense)
    quanto.quantize(holder, weights=setting)
    with without_compiling():
        quanto.freeze(holder)
    return holder[0]
