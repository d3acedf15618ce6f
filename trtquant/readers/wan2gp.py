"""Wan2GP's ``BNBNF4WeightTensor``: bitsandbytes' data in a quanto tensor, told by its attributes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trtquant import metadata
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
    state, shape = _state(tensor), tuple(tensor._original_shape)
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


def _state(tensor: Any) -> layout.State:
    """Wan2GP keeps the checkpoint's bytes. A parsed state will do too, and with none the attributes stand."""
    state = tensor._quant_state
    if isinstance(state, Tensor):
        return layout.State.of(state)
    given = state if isinstance(state, Mapping) else getattr(state, "__dict__", {})
    fields = {
        "quant_type": given.get("quant_type", "nf4"),
        "blocksize": given.get("blocksize", tensor._blocksize),
        "shape": list(given.get("shape", tensor._original_shape)),
    }
    return metadata.validated(layout.State, fields | {"dtype": "float32"}, "its quantization state")
