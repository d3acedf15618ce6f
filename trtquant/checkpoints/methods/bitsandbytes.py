"""Reads bitsandbytes' state dicts: NF4, FP4 and LLM.int8."""

import functools
from typing import Annotated

from pydantic import Field

from trtquant.checkpoints.layer_tensors import Loaded, Reader, SavedLayer
from trtquant.checkpoints.methods import quanto
from trtquant.checkpoints.quantization_config import Config
from trtquant.core import json_metadata
from trtquant.core.errors import InputError
from trtquant.formats import QuantizedLayer, QuantizedWeight
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.readers import bitsandbytes_layout as layout

_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in ("nf4", "fp4")}
_NO_THRESHOLD = (
    "The file does not record LLM.int8's outlier threshold, so every input column stays unquantized. "
    'To set one, pass config={"quant_method": "bitsandbytes", "llm_int8_threshold": 6.0}.'
)


class _Config(json_metadata.Lenient):
    llm_int8_threshold: Annotated[float, Field(ge=0)] = 6.0


def reader(saved: SavedLayer, config: Config | None) -> Reader | None:
    if saved.has(*_STATES, "weight.absmax", "weight.quant_map"):
        return _four_bit
    if not saved.has("SCB", "weight_format"):
        return None
    if config is None or config.method != "bitsandbytes":
        return functools.partial(_int8, threshold=None)
    return functools.partial(_int8, threshold=config.validated(_Config).llm_int8_threshold)


def _four_bit(saved: SavedLayer) -> Loaded:
    key = saved.present(*_STATES)
    state = layout.State.of(saved.take(key))
    if state.quant_type != _STATES[key]:
        raise InputError(f"{key} says that the weight is {state.quant_type}. {SAME_CHECKPOINT}")
    absmax = saved.take("weight.absmax")
    scales: QuantizedWeight | None = None
    if state.nested_blocksize is not None or saved.has("weight.nested_absmax"):
        if state.nested_blocksize is None or state.nested_offset is None:
            raise InputError(f"its scales are nested, but its state does not say how. {SAME_CHECKPOINT}")
        parts = saved.scales("weight.nested_absmax"), saved.scales("weight.nested_quant_map")
        scales = layout.blockwise(absmax, *parts, state.nested_blocksize, state.nested_offset)
    parts4 = state.quant_type, tuple(state.shape), saved.take("weight"), state.blocksize
    weight = layout.four_bit(*parts4, scales or absmax, saved.scales("weight.quant_map"))
    quanto.take_placeholders(saved)  # Wan2GP saves NF4 weights from quanto layers.
    saved.unused.add("input_scale")
    return Loaded(QuantizedLayer(saved.name, layout.SOURCE, weight))


def _int8(saved: SavedLayer, *, threshold: float | None) -> Loaded:
    arrangement = saved.optional("weight_format")
    if arrangement is not None and arrangement.float().any():
        raise InputError("its weight is in a tiled GPU layout. Save it again with a current bitsandbytes.")
    weight = layout.int8(saved.take("weight", ndim=2), saved.scales("SCB"))
    if threshold is None:
        return Loaded(QuantizedLayer(saved.name, layout.SOURCE, weight, note=_NO_THRESHOLD, exact=False))
    return Loaded(layout.llm_int8(saved.name, weight, threshold))
