"""Stops a loaded model from computing with a tensor that is still on the meta device.

Such a tensor is one that the model's constructor computes and no checkpoint holds. Many PyTorch ops accept a
meta tensor together with real ones, and return uninitialized memory without an error.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtquant.checkpoints.layer_tensors import joined
from trtquant.core.errors import InputError


def mark(model: nn.Module) -> None:
    """Guards the model's meta buffers and attributes. A model that never reads them still runs."""
    for path, module in model.named_modules():
        for table in (module._buffers, vars(module)):
            for name, value in table.items():
                if type(value) is Tensor and value.is_meta:
                    table[name] = empty = value.as_subclass(_Empty)
                    empty.key = joined(path, name)


class _Empty(Tensor):
    """A meta tensor that raises if an op combines it with a real one. Other ops return an ``_Empty``."""

    key = "a tensor"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        key = next((x.key for x in tensors if isinstance(x, cls)), cls.key)
        if any(x.ndim and not x.is_meta for x in tensors if not isinstance(x, cls)):
            raise InputError(
                f"{key} is on the meta device, and has no values. Compute it, or make the module under "
                "accelerate.init_empty_weights(), which leaves only parameters empty."
            )
        result = super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        return pytree.tree_map_only(cls, lambda x: _named(x, key), result)


def _named(x: _Empty, key: str) -> Tensor:
    """Passes the key on to a result. A result that is real, as from ``to_empty``, needs no guard."""
    x.key = key
    with torch._C.DisableTorchFunctionSubclass():
        return x if x.is_meta else x.as_subclass(Tensor)
