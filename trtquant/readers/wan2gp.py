"""Wan2GP's ``BNBNF4WeightTensor``: bitsandbytes' data in a quanto tensor, told by its attributes."""

from typing import Any

from trtquant.errors import InputError
from trtquant.formats import QuantizedLayer, assembly
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers import bitsandbytes_layout as layout
from trtquant.readers.found import Packed

_ATTRIBUTES = ("_data", "_absmax", "_quant_map", "_quant_state", "_original_shape", "_blocksize")


def read_tensor(name: str, tensor: Any) -> Packed | None:
    if not all(hasattr(tensor, attribute) for attribute in _ATTRIBUTES):
        return None
    # Wan2GP assumes blocks of 64 where it cannot parse the state, so its attributes alone prove nothing.
    state, shape = layout.State.of(tensor._quant_state), tuple(tensor._original_shape)
    if not tuple(state.shape) == shape == tuple(tensor.shape) or state.blocksize != tensor._blocksize:
        raise InputError(
            f"the weight is {assembly.dims(tensor.shape)} in blocks of {tensor._blocksize}, but its state "
            f"says {assembly.dims(state.shape)} in blocks of {state.blocksize}. {SAME_CHECKPOINT}"
        )
    if not tensor._absmax.is_floating_point():
        raise InputError(
            "its scales are nested, and Wan2GP has dropped the second level that decodes them. "
            "Read the checkpoint with trtquant.load(file, into=module)."
        )
    scales = tensor._absmax.reshape(-1)
    weight = layout.four_bit(
        state.quant_type, shape, tensor._data, state.blocksize, scales, tensor._quant_map
    )
    return Packed(QuantizedLayer(name, "wan2gp", weight.checked()), tensor.dtype, original=tensor)
