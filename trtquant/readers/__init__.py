"""Private. One file per source library, each turning that library's live modules into our value types."""

import torch
from torch import nn

from trtquant.errors import InputError, about
from trtquant.readers import bitsandbytes, modelopt
from trtquant.readers.found import Found

_READERS = (bitsandbytes.read, modelopt.read)


def read(name: str, module: nn.Module) -> Found | None:
    """What is quantized in this module itself. Leaves the module as it was."""
    with about(name), torch.no_grad():
        for reader in _READERS:
            if (found := reader(name, module)) is not None:
                return found
        _refuse_unread_tensors(module)
    return None


def _refuse_unread_tensors(module: nn.Module) -> None:
    """Export would trace through a quantized tensor subclass, and the engine would hold it dense."""
    for attribute, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        kind = type(tensor)
        is_subclass = kind not in (torch.Tensor, nn.Parameter)
        wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_subclass and (wraps or not tensor.is_floating_point()):
            raise InputError(
                f"{attribute} is a {kind.__module__}.{kind.__name__}, which trtquant cannot read. It reads "
                "ModelOpt NVFP4 and FP8 after mtq.quantize, and bitsandbytes' Linear4bit."
            )
