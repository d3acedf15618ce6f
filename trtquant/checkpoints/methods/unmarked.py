"""Layers that nothing describes. Only FP8 has one meaning whoever wrote it."""

import torch

from trtquant.checkpoints.entry import SCALE_KEYS, Entry, Stored
from trtquant.errors import InputError
from trtquant.formats import QuantizedLayer, assembly

SOURCE = "safetensors"
_WAY_OUT = (
    "Use the file with its config.json or its ComfyUI markers, or pass the quantization_config as config=."
)


def read(entry: Entry, *, needs_scale: bool) -> Stored:
    """``needs_scale``: other layers of the file have scales, so one without has lost its own."""
    if entry.has("weight_scale_2"):
        raise InputError(
            "it is NVFP4 with no marker. ModelOpt and ComfyUI use the same keys with opposite nibble orders, "
            f"so its values cannot be known. {_WAY_OUT}"
        )
    codes = None if entry.has("qweight", "weight_packed") else entry.take("weight")
    others = [key for key in SCALE_KEYS if key != "weight_scale"]
    if codes is None or codes.dtype not in assembly.FLOAT8_FORMATS or entry.has(*others):
        found = (
            "it is quantized" if codes is None or entry.has(*SCALE_KEYS) else f"its weight is {codes.dtype}"
        )
        raise InputError(
            f"{found}, but the scales or the marker that say how to read it are missing. {_WAY_OUT}"
        )
    is_linear = codes.ndim == 2 and "Embedding" not in entry.classes
    if entry.has("weight_scale", "input_scale") or (needs_scale and is_linear):
        scale = assembly.per_row(entry.scales("weight_scale"), codes)
    else:
        scale = torch.ones(1)
    activation = entry.inputs("fp8") if entry.has("input_scale") else None
    note = "No marker describes this FP8 layer, so its input is quantized only if it has an input_scale."
    return Stored(QuantizedLayer(entry.name, SOURCE, assembly.eight_bit(codes, scale), activation, note))
