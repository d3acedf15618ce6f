"""Puts tensors on devices: the inputs of a call beside its model, and zeros that cost next to nothing."""

import itertools
import math
import mmap
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


def devices_of(model: nn.Module) -> list[torch.device]:
    """The devices of the model's weights, in order. Scalars do not count, since they may stay on the CPU."""
    weights = itertools.chain(model.parameters(), model.buffers())
    return list(dict.fromkeys(x.device for x in weights if x.ndim and not x.is_meta))


def beside(model: nn.Module, inputs: Any) -> Any:
    """The inputs, with each tensor on the device of the model's first weight. The model never moves.

    A model may be spread over several devices, so a tensor that is on any of them stays where it is.
    """
    devices = devices_of(model)

    def moved(x: Tensor) -> Tensor:
        return x if x.is_meta or not devices or x.device in devices else x.to(devices[0])

    return pytree.tree_map_only(Tensor, moved, inputs)


def cpu_by_default() -> AbstractContextManager[Any]:
    """Undoes a host's ``set_default_device``. Otherwise it does nothing, since a mode slows every op."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like ``torch.zeros``. On the CPU, the system supplies each page only if it is used."""
    if device.type != "cpu" or not (nbytes := math.prod(shape) * dtype.itemsize):
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape)).detach()  # Dynamo treats a view otherwise.
