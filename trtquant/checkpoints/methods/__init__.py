"""One file for each way of saving a quantized layer, and the choice among them."""

import functools
from collections.abc import Callable, Mapping

from trtquant.checkpoints.description import Config, Description
from trtquant.checkpoints.entry import SCALE_KEYS, Entry, Reader
from trtquant.checkpoints.methods import (
    auto_round,
    awq,
    bitsandbytes,
    comfyui,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    quanto,
    unmarked,
)
from trtquant.errors import InputError

_BY_CONFIG: dict[str, Callable[[Config], Reader]] = {
    "modelopt": modelopt.reader,
    "fp8": fp8.reader,
    "gptq": gptq.reader,
    "awq": awq.reader,
    "auto-round": auto_round.reader,
    "compressed-tensors": compressed_tensors.reader,
}
_BY_KEYS = ("bitsandbytes", "quanto")


def readers_for(entries: Mapping[str, Entry], description: Description) -> dict[str, Reader]:
    """A reader for each entry that is quantized. One file may mix methods."""
    config, by_config = description.config, None
    if config is not None and config.method in _BY_CONFIG:
        by_config = _BY_CONFIG[config.method](config)
    elif config is not None and config.method not in _BY_KEYS:
        known = ", ".join((*_BY_KEYS, *_BY_CONFIG))
        raise InputError(
            f"{config.place}: trtquant cannot read checkpoints made by "
            f"{config.method or 'an unnamed method'}. It reads {known}. Use one of those, or the float model "
            "with --quantize."
        )
    is_scaled = config is not None or any(
        entry.has_codes and entry.has(*SCALE_KEYS) for entry in entries.values()
    )
    # ComfyUI takes a float8 weight as it is where other layers have markers of their own.
    marks_layers = description.comfy_layers is not None or any(e.has("comfy_quant") for e in entries.values())

    is_compressed = config is not None and config.method == "compressed-tensors"
    claims = compressed_tensors.claims(config) if config and is_compressed else lambda entry: False

    def choose(entry: Entry) -> Reader | None:
        # Beside a dense weight, or none, scales are leftovers.
        is_packed = entry.has_codes and entry.has(*SCALE_KEYS, "qzeros")
        looks_quantized = is_packed or entry.has_narrow_weight or claims(entry)
        own = bitsandbytes.reader(entry, config) or quanto.reader(entry, description.quanto_map)
        if own is None and by_config is not None and not entry.has("comfy_quant"):
            return by_config if looks_quantized else None
        own = own or comfyui.reader(entry, description)
        if own is not None or not looks_quantized:
            return own
        is_covered = entry.name.startswith(tuple(description.legacy_markers))
        return functools.partial(unmarked.read, needs_scale=is_covered or (is_scaled and not marks_layers))

    return {name: reader for name, entry in entries.items() if (reader := choose(entry)) is not None}
