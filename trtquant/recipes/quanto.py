"""Applies optimum-quanto's recipes."""

from typing import Any

from torch import nn


def quantize_layer(quanto: Any, setting: str, dense: nn.Linear) -> nn.Module:
    holder = nn.Sequential(dense)
    quanto.quantize(holder, weights=setting)
    quanto.freeze(holder)
    return holder[0]
