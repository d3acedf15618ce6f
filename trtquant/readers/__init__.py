"""Private. One file per source library, each turning that library's live objects into our value types."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trtquant.errors import InputError, about
from trtquant.readers import bitsandbytes, comfy_kitchen, modelopt, quanto, registry, torchao, wan2gp
from trtquant.readers.found import Found, Packed, Tensors

# Wan2GP's tensor derives from quanto's, so it comes first.
_TENSOR_READERS = (
    registry.read_tensor,
    wan2gp.read_tensor,
    quanto.read_tensor,
    comfy_kitchen.read_tensor,
    bitsandbytes.read_tensor,
)

torchao.register()


def read(name: str, module: nn.Module) -> Found | None:
    """What is quantized in this module itself. Leaves the module as it was."""
    with about(name), torch.no_grad():
        found = (
            bitsandbytes.read(name, module)
            or modelopt.read(name, module)
            or quanto.read(name, module, _read_tensor)
        )
        if found is not None:
            return found
        weights = {
            attribute: _read_tensor(
                name if attribute == "weight" else f"{name}.{attribute}", tensor, attribute
            )
            for attribute, tensor in _tensors(module)
            if is_packed(tensor)
        }
    return Tensors(weights) if weights else None


def is_packed(value: object) -> bool:
    """Export would trace through such a tensor, and the engine would hold it dense."""
    if not isinstance(value, Tensor) or type(value) in (Tensor, nn.Parameter):
        return False
    wraps = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return wraps or not value.is_floating_point() or hasattr(value, "quant_state") or registry.knows(value)


def _tensors(module: nn.Module) -> Iterator[tuple[str, object]]:
    for attribute, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
        if attribute in ("_parameters", "_buffers"):
            continue
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        )
        if any(map(is_packed, items)):
            raise InputError(
                f"{attribute} is a {type(value).__name__} of quantized tensors, where trtquant cannot "
                "replace them. Make each an attribute, or use nn.ParameterList."
            )
        yield attribute, value


def _read_tensor(name: str, tensor: object, attribute: str = "weight") -> Packed:
    assert isinstance(tensor, Tensor)
    if tensor.is_meta:
        raise InputError(f"{attribute} is on the meta device. Load the whole model into memory first.")
    for reader in _TENSOR_READERS:
        if (packed := reader(name, tensor)) is not None:
            return packed
    raise InputError(
        f"{attribute} is a {type(tensor).__module__}.{type(tensor).__name__}, which trtquant cannot read. "
        "Quantize it another way, or describe that class with trtquant.register_reader."
    )
