"""Layers that nothing describes. Only FP8 has one meaning whoever wrote it."""

import torch
from torch import Tensor

from trtquant.checkpoints.entry import SCALE_KEYS, Entry, Stored
from trtquant.checkpoints.methods.comfyui import INPUT_SCALE, WEIGHT_SCALE
from trtquant.errors import InputError
from trtquant.formats import QuantizedLayer, assembly
from trtquant.formats.packing import as_bytes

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
    others = [key for key in SCALE_KEYS if key not in WEIGHT_SCALE]
    if codes is None or codes.dtype not in assembly.FLOAT8_FORMATS or entry.has(*others):
        found = (
            "it is quantized" if codes is None or entry.has(*SCALE_KEYS) else f"its weight is {codes.dtype}"
        )
        raise InputError(
            f"{found}, but the scales or the marker that say how to read it are missing. {_WAY_OUT}"
        )
    is_linear = codes.ndim == 2 and "Embedding" not in entry.classes and not entry.is_tensor
    if entry.has(*WEIGHT_SCALE, *INPUT_SCALE):
        scale = assembly.per_row(entry.scales(entry.spelled(*WEIGHT_SCALE)), codes, or_one=True)
        note = "No marker describes this FP8 layer, so its input is quantized only if it has an input_scale."
    elif (needs_scale and is_linear) or _fills_its_range(codes):
        raise InputError(
            "its FP8 weight has been scaled, but the scale is missing. Use a complete checkpoint."
        )
    else:
        scale, note = torch.ones(1), "This FP8 weight has no scale, so its codes are taken for its values."
    activation = entry.inputs("fp8", entry.spelled(*INPUT_SCALE)) if entry.has(*INPUT_SCALE) else None
    return Stored(QuantizedLayer(entry.name, SOURCE, assembly.eight_bit(codes, scale), activation, note))


def _fills_its_range(codes: Tensor) -> bool:
    """Scaling takes the largest code to the top of the range, far above any trained weight."""
    half = torch.tensor(torch.finfo(codes.dtype).max / 2).to(codes.dtype)
    return not codes.is_meta and bool((as_bytes(codes) & 0x7F).max() >= as_bytes(half))
