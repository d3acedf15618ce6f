"""Reads a packed tensor of any library, by trying each reader in turn."""

from torch import Tensor

from trtquant.core.errors import InputError
from trtquant.core.libraries import functions
from trtquant.readers import registry
from trtquant.readers.results import Packed


def read_packed(name: str, tensor: object, attribute: str = "weight") -> Packed:
    assert isinstance(tensor, Tensor)
    if tensor.is_meta:
        raise InputError(f"{attribute} is on the meta device. Load the whole model into memory first.")
    for reader in (registry.read_tensor, *functions("trtquant.readers", "read_tensor").values()):
        if (packed := reader(name, tensor)) is not None:
            return packed
    raise InputError(
        f"{attribute} is a {type(tensor).__module__}.{type(tensor).__name__}, which trtquant cannot read. "
        "Quantize it another way, or describe that class with trtquant.register_reader."
    )
