"""AutoAWQ's ``ScaledActivation``, whose ``scales`` are saved under the name of an activation function.

AWQ normally folds a layer's column scales into the weight of the layer before it. Where a function such as
GELU lies between the two, it cannot, and divides the function's output by the scales instead.
"""

import functools

import torch
from torch import Tensor, nn

from trtquant.checkpoints.destination_module import Destination, Edit
from trtquant.core.errors import InputError
from trtquant.core.wording import dims
from trtquant.formats.weight import SAME_CHECKPOINT


class ScaledActivation(nn.Module):
    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales, requires_grad=False)
        self.train(act.training)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(x)
        return (y.float() / self.scales.float()).to(y.dtype)


def edit_for(key: str, scales: Tensor, destination: Destination) -> Edit | None:
    """The edit that wraps an activation function, or None if ``key`` is not the ``scales`` of one."""
    name, _, attribute = key.rpartition(".")
    act = destination.layers.get(name)
    if attribute != "scales" or not name or act is None or act._modules or act._parameters:
        return None
    parent, siblings = destination.owner(name), name[: name.rfind(".") + 1]
    weights = (f"{siblings}{child}.weight" for child in parent._modules)
    consumers = [key for key in weights if (destination.packed_shape(key) or ())[1:] == (scales.numel(),)]
    if not consumers or scales.shape[-1:] != (scales.numel(),):
        raise InputError(f"scales is {dims(scales.shape)}, which no layer beside it takes. {SAME_CHECKPOINT}")
    values = scales.flatten().to(destination.device(consumers[0]), torch.float32)
    if not (scales.is_floating_point() and values.isfinite().all() and values.all()):
        raise InputError("scales has a zero, a NaN, an infinity or integers. Load an undamaged checkpoint.")
    wrapper = ScaledActivation(act, values)
    return functools.partial(parent._modules.__setitem__, name.removeprefix(siblings), wrapper)
