"""Applies torchao's recipes."""

from typing import Any

from torch import nn


def quantize_layer(torchao: Any, setting: str, dense: nn.Linear) -> nn.Module:
    # By default, torchao would change Inductor's global settings.
    torchao.quantize_(dense, getattr(torchao, setting)(set_inductor_config=False))
    return dense
