"""Reads quantized layers that no configuration or marker describes.

Only FP8 is accepted, since it is the one format that means the same whichever library wrote it.
"""

import torch
from torch import Tensor

from trtquant.checkpoints.layer_tensors import SCALE_KEYS, Loaded, SavedLayer
from trtquant.checkpoints.methods.comfyui import INPUT_SCALE, WEIGHT_SCALE
from trtquant.core.errors import InputError
from trtquant.formats import QuantizedLayer, constructors
from trtquant.formats.packing import as_bytes

SOURCE = "safetensors"
_FIX = "Use the file with its config.json or its ComfyUI markers, or pass the quantization_config as config=."


def read(saved: SavedLayer, *, needs_scale: bool) -> Loaded:
    """``needs_scale`` says that other layers have scales, so a layer without one must have lost it."""
    if saved.has("weight_scale_2"):
        raise InputError(
            "it is NVFP4 with no marker. ModelOpt and ComfyUI use the same keys with opposite nibble orders, "
            f"so its values cannot be known. {_FIX}"
        )
    codes = None if saved.has("qweight", "weight_packed") else saved.take("weight")
    others = [key for key in SCALE_KEYS if key not in WEIGHT_SCALE]
    if codes is None or codes.dtype not in constructors.FLOAT8_FORMATS or saved.has(*others):
        what = "is quantized" if codes is None or saved.has(*SCALE_KEYS) else f"is {codes.dtype}"
        raise InputError(f"its weight {what}, but the scales or metadata to read it are missing. {_FIX}")
    is_linear = codes.ndim == 2 and "Embedding" not in saved.classes and not saved.is_bare
    if saved.has(*WEIGHT_SCALE, *INPUT_SCALE):
        scale = constructors.per_row(saved.scales(saved.present(*WEIGHT_SCALE)), codes, or_one=True)
        note = "No marker describes this FP8 layer, so its input is quantized only if it has an input_scale."
    elif (needs_scale and is_linear) or _fills_its_range(codes):
        raise InputError("its FP8 weight was scaled, but the scale is missing. Use a complete checkpoint.")
    else:
        scale, note = torch.ones(1), "This FP8 weight has no scale, so its codes are used as its values."
    activation = saved.activation("fp8", saved.present(*INPUT_SCALE)) if saved.has(*INPUT_SCALE) else None
    return Loaded(QuantizedLayer(saved.name, SOURCE, constructors.eight_bit(codes, scale), activation, note))


def _fills_its_range(codes: Tensor) -> bool:
    """Whether the codes look scaled: a scaled weight reaches FP8's maximum, which no trained one nears."""
    half = torch.tensor(torch.finfo(codes.dtype).max / 2).to(codes.dtype)
    return not codes.is_meta and bool((as_bytes(codes) & 0x7F).max() >= as_bytes(half))
