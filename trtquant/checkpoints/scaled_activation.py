"""AutoAWQ's ``ScaledActivation``, whose ``scales`` are saved under an activation function's name.

Where a function such as GELU comes before a layer, AWQ cannot fold that layer's column scales into the
weight ahead of it, so it divides the function's result by them.
"""

import functools

import torch
from torch import Tensor, nn

from trtquant.checkpoints.skeleton import Edit, Skeleton
from trtquant.errors import InputError
from trtquant.formats.assembly import dims
from trtquant.formats.weight import SAME_CHECKPOINT


class ScaledActivation(nn.Module):
    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales, requires_grad=False)
        self.train(act.training)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x)
        return (y.float() / self.scales.float()).to(y.dtype)


def edit_for(key: str, scales: Tensor, skeleton: Skeleton) -> Edit | None:
    """None unless the model's key is ``scales`` under a module that holds nothing."""
    name, _, attribute = key.rpartition(".")
    act = skeleton.layers.get(name)
    if attribute != "scales" or not name or act is None or act._modules or act._parameters:
        return None
    parent, siblings = skeleton.owner(name), name[: name.rfind(".") + 1]
    weights = (f"{siblings}{child}.weight" for child in parent._modules)
    readers = [key for key in weights if (skeleton.packed_shape(key) or ())[1:] == (scales.numel(),)]
    if not readers or scales.shape[-1:] != (scales.numel(),):
        raise InputError(f"scales is {dims(scales.shape)}, which no layer beside it takes. {SAME_CHECKPOINT}")
    values = scales.flatten().to(skeleton.device(readers[0]), torch.float32)
    if not (scales.is_floating_point() and values.isfinite().all() and values.all()):
        raise InputError("scales has a zero, NaN or infinity, or is no float. Load an undamaged checkpoint.")
    return functools.partial(
        parent._modules.__setitem__, name[len(siblings) :], ScaledActivation(act, values)
    )
