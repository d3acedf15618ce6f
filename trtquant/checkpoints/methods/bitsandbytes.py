"""bitsandbytes' state dicts, 4-bit and LLM.int8."""

import functools
from typing import Annotated

from pydantic import Field

from trtquant import metadata
from trtquant.checkpoints.description import Config
from trtquant.checkpoints.entry import Entry, Reader, Stored
from trtquant.checkpoints.methods import quanto
from trtquant.errors import InputError
from trtquant.formats import QuantizedLayer, QuantizedWeight
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers import bitsandbytes_layout as layout

_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in ("nf4", "fp4")}
_NO_THRESHOLD = (
    "The file does not record LLM.int8's outlier threshold, so every input column stays unquantized. "
    'To set one, pass config={"quant_method": "bitsandbytes", "llm_int8_threshold": 6.0}.'
)


class _Config(metadata.Lenient):
    llm_int8_threshold: Annotated[float, Field(ge=0)] = 6.0


def reader(entry: Entry, config: Config | None) -> Reader | None:
    if entry.has(*_STATES, "weight.absmax", "weight.quant_map"):
        return _four_bit
    if not entry.has("SCB", "weight_format"):
        return None
    if config is None or config.method != "bitsandbytes":
        return functools.partial(_int8, threshold=None)
    threshold = metadata.validated(_Config, dict(config.data), config.place).llm_int8_threshold
    return functools.partial(_int8, threshold=threshold)


def _four_bit(entry: Entry) -> Stored:
    key = next((key for key in _STATES if entry.has(key)), next(iter(_STATES)))
    state = layout.State.of(entry.take(key))
    if state.quant_type != _STATES[key]:
        raise InputError(f"{key} says that the weight is {state.quant_type}. {SAME_CHECKPOINT}")
    absmax = entry.take("weight.absmax")
    scales: QuantizedWeight | None = None
    if state.nested_blocksize is not None or entry.has("weight.nested_absmax"):
        if state.nested_blocksize is None or state.nested_offset is None:
            raise InputError(f"its scales are nested, but its state does not say how. {SAME_CHECKPOINT}")
        parts = entry.scales("weight.nested_absmax"), entry.scales("weight.nested_quant_map")
        scales = layout.blockwise(absmax, *parts, state.nested_blocksize, state.nested_offset)
    parts4 = state.quant_type, tuple(state.shape), entry.take("weight"), state.blocksize
    weight = layout.four_bit(*parts4, scales or absmax, entry.scales("weight.quant_map"))
    quanto.take_placeholders(entry)  # Wan2GP's layers are quanto's.
    entry.unused.add("input_scale")
    return Stored(QuantizedLayer(entry.name, layout.SOURCE, weight))


def _int8(entry: Entry, *, threshold: float | None) -> Stored:
    arrangement = entry.optional("weight_format")
    if arrangement is not None and arrangement.float().any():
        raise InputError("its weight_format is a GPU's tiled one. Save it again with a current bitsandbytes.")
    weight = layout.int8(entry.take("weight", ndim=2), entry.scales("SCB"))
    if threshold is None:
        return Stored(QuantizedLayer(entry.name, layout.SOURCE, weight, note=_NO_THRESHOLD, exact=False))
    return Stored(layout.llm_int8(entry.name, weight, threshold))
