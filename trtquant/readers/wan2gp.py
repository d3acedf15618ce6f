"""The reader for Wan2GP's ``BNBNF4WeightTensor``, a quanto tensor that holds bitsandbytes' data.

The tensor is recognized by its attributes, so Wan2GP need not be importable.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.core.libraries import LIBRARIES
from trtquant.core.wording import dims
from trtquant.formats import QuantizedLayer
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers import bitsandbytes_layout as layout
from trtquant.readers.results import Packed

_ATTRIBUTES = ("_data", "_absmax", "_quant_map", "_quant_state", "_original_shape", "_blocksize")


def read_tensor(name: str, tensor: Any) -> Packed | None:
    if not all(hasattr(tensor, attribute) for attribute in _ATTRIBUTES):
        return None
    # Wan2GP assumes blocks of 64 if it cannot parse the state, so check its attributes against the state.
    state, shape = _state(tensor), tuple(tensor._original_shape)
    if not tuple(state.shape) == shape == tuple(tensor.shape) or state.blocksize != tensor._blocksize:
        raise InputError(
            f"the weight is {dims(tensor.shape)} in blocks of {tensor._blocksize}, but its state "
            f"says {dims(state.shape)} in blocks of {state.blocksize}. {SAME_CHECKPOINT}"
        )
    if not tensor._absmax.is_floating_point():
        raise InputError(
            "its scales are nested, and Wan2GP has dropped the second level that dequantizes them. "
            "Read the checkpoint with trtquant.load(file, into=module)."
        )
    scales, table = tensor._absmax.reshape(-1), tensor._quant_map
    weight = layout.four_bit(state.quant_type, shape, tensor._data, state.blocksize, scales, table)
    return Packed(
        QuantizedLayer(name, LIBRARIES["wan2gp"].name, weight.checked()), tensor.dtype, original=tensor
    )


def _state(tensor: Any) -> layout.State:
    """Wan2GP keeps the state as the checkpoint's bytes. A parsed state is accepted too.

    Any field that a parsed state lacks is taken from the tensor's attributes.
    """
    state = tensor._quant_state
    if isinstance(state, Tensor):
        return layout.State.of(state)
    given = state if isinstance(state, Mapping) else getattr(state, "__dict__", {})
    fields = {
        "quant_type": given.get("quant_type", "nf4"),
        "blocksize": given.get("blocksize", tensor._blocksize),
        "shape": list(given.get("shape", tensor._original_shape)),
    }
    return json_metadata.validated(layout.State, fields | {"dtype": "float32"}, "its quantization state")
