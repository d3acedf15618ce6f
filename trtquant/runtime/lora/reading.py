"""Reads a LoRA adapter as PEFT, diffusers, kohya's scripts or ComfyUI save it."""

import math
import os
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from trtquant.core.errors import InputError, about
from trtquant.core.paths import expanded
from trtquant.core.tensor_files import open_checkpoint
from trtquant.core.wording import some
from trtquant.runtime.lora import configuration

Adapter = str | os.PathLike[str] | Mapping[str, Tensor]

_FILES = (configuration.PEFT_FILE, "pytorch_lora_weights.safetensors")
_KEY = re.compile(
    r"(?:(?P<layer>.+?)[._])?"
    r"(?:lora(?:_linear_layer)?[._](?P<role>A|B|down|up)(?:\.(?P<adapter>[^.]+))??(?:\.weight)?"
    r"|(?:lora[._]down\.weight\.|(?<![^.])(?:lora_)?)(?P<alpha>alpha))"
)
_TEXT_ENCODER = re.compile(r"lora_te\d*_|text_encoders?(_\d)?\.")
_ALPHA_DEFAULTS_TO_RANK = re.compile(
    r"(transformer|unet|(model\.)?diffusion_model)\.(?!base_model\.)|lora_|lycoris_"
)
"""The key prefixes of diffusers, ComfyUI and kohya. Their loaders use the rank where alpha is missing."""
_DIFFERENCES = {
    **dict.fromkeys(("diff", "w_norm"), ("", ".scale", ".weight")),
    **dict.fromkeys(("diff_b", "b_norm"), (".bias",)),
    "diff_m": (".modulation",),
}
"""For each last part of a key that is added to a whole parameter, what that parameter's name may end in."""
_PEFT_MATRIX = re.compile(r"(^|\.)lora_[AB](\.|$)")


@dataclass(frozen=True)
class Pair:
    """One layer's LoRA matrices. They add ``scale * up @ down @ input`` to the layer's output."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Difference:
    """A change to all of one parameter, whose name is ``owner`` followed by one of ``ends``."""

    key: str
    owner: str
    ends: tuple[str, ...]
    values: Tensor


Contents = tuple[dict[str, Pair], list[Difference]]


def read(adapter: Adapter, alpha: float | None, model_layers: Collection[str]) -> Contents:
    """Returns the adapter's matrices, by the names that it uses for the layers, and its differences.

    ``alpha`` applies if the adapter stores none. ``model_layers`` are the model's own layer names, which can
    look like a format's prefix: GPT-2's start with ``transformer``, as the keys of diffusers do.
    """
    if isinstance(adapter, Mapping):
        return _contents(adapter, None, None, alpha, model_layers)
    if not isinstance(adapter, str | os.PathLike) or not str(adapter) or "\0" in str(adapter):
        raise InputError(f"the adapter is {adapter!r:.60}. Pass a path or a state dict, or None to clear.")
    path = expanded(adapter)
    file = next((path / name for name in _FILES if os.path.isfile(path / name)), path)  # noqa: PTH113
    checkpoint = open_checkpoint(file)
    with about(path):
        config = configuration.in_header(checkpoint.header)
        config_file = checkpoint.directory / configuration.NAME
        if config is None and config_file.is_file() and configuration.is_for(checkpoint.path):
            config = configuration.read(config_file)
        return _contents(checkpoint.tensors, config, config_file, alpha, model_layers)


def _contents(
    tensors: Mapping[str, Tensor],
    config: configuration.Config | None,
    config_file: Path | None,
    alpha: float | None,
    model_layers: Collection[str],
) -> Contents:
    """Finds each layer's scale. ``config_file`` is where adapter_config.json would be, if there is a file."""
    (layers, differences), pairs = _sorted(tensors, model_layers), {}
    scale: float | None
    has_alphas = any("alpha" in found for found in layers.values())
    has_peft_keys = any(map(_PEFT_MATRIX.search, tensors))
    has_default = all(name not in model_layers and _ALPHA_DEFAULTS_TO_RANK.match(name) for name in layers)
    is_from_peft = has_peft_keys and not has_default
    if has_peft_keys and config is None and config_file is not None and config_file.is_file():
        # A conversion script may have changed the keys' prefix and left PEFT's configuration in place.
        is_from_peft |= not has_alphas and not config_file.with_name(configuration.PEFT_FILE).exists()
        if is_from_peft:
            configuration.check_ambiguous(config_file)
    for layer, found in layers.items():
        with about(layer or "the top level"):
            down, up = _matrices(found)
            if "alpha" in found:
                scale = found["alpha"].double().item() / len(down)
            elif config is not None:
                name = re.sub(r"^((transformer|unet)\.)?(base_model\.model\.)?", "", layer)
                scale = config.scale(layer if layer in model_layers else name, len(down), alpha)
            elif alpha is not None and (is_from_peft or not has_alphas):
                scale = alpha / len(down)
            else:
                scale = None if is_from_peft else 1.0
        if scale is None:
            raise _no_alpha(config_file, is_read=config is not None)
        pairs[layer] = Pair(down, up, scale)
        if "bias" in found:
            bias = _difference(f"{layer}.lora_B.bias", layer, (".bias",), found["bias"])
            differences.append(replace(bias, values=bias.values.float() * scale))
    return pairs, differences


def _no_alpha(config_file: Path | None, *, is_read: bool) -> InputError:
    if is_read:
        cause, advice = "its configuration has no lora_alpha", "Add it there"
    elif config_file is None:
        cause, advice = f"a state dict comes without {configuration.NAME}", "Pass the adapter's directory"
    else:
        state = "may be for another file there" if config_file.is_file() else "is missing"
        cause, advice = f"{config_file} {state}", configuration.OWN_DIRECTORY
    return InputError(
        f"this PEFT adapter's alpha, which sets its strength, is unknown: {cause}. {advice}, or give the "
        "lora_alpha that it was trained with as alpha= (--lora-alpha)."
    )


def _sorted(
    tensors: Mapping[str, Tensor], model_layers: Collection[str]
) -> tuple[dict[str, dict[str, Tensor]], list[Difference]]:
    """Each layer's tensors by their roles, and the differences that are not all zeros."""
    if not all(isinstance(key, str) and isinstance(x, Tensor) for key, x in tensors.items()):
        raise InputError("the state dict must map names to tensors. Remove its other entries.")
    has_text_encoder = any(map(_TEXT_ENCODER.match, model_layers))
    skipped = [key for key in tensors if _TEXT_ENCODER.match(key) and not has_text_encoder]
    ignored, differences = set(skipped), []
    for key, x in tensors.items():
        owner, _, last = key.rpartition(".")
        if last in _DIFFERENCES and key not in ignored:
            ignored.add(key)
            difference = _difference(key, owner, _DIFFERENCES[last], x)
            differences += [difference] if x.float().any() else []
    keys = {key: _KEY.fullmatch(key) for key in tensors if key not in ignored}
    if unknown := [key for key, match in keys.items() if match is None]:
        raise InputError(
            f"{some(unknown, 3)}: neither a LoRA matrix nor its alpha, as PEFT, diffusers, kohya or ComfyUI "
            "name them. Convert the file, or pass a state dict without those keys."
        )
    if not (keys or differences):
        raise InputError("it has no LoRA matrix for this model. Check the file.")
    if skipped:
        warnings.warn(
            f"{some(skipped)}: for a text encoder, which the engine does not hold, so they are skipped. Load "
            "them with the pipeline's lora_state_dict and load_lora_into_text_encoder.",
            stacklevel=1,
        )
    layers: dict[str, dict[str, Tensor]] = {}
    for key, match in keys.items():
        assert match is not None
        role = match["alpha"] or {"A": "down", "B": "up"}.get(match["role"], match["role"])
        layer = match["layer"] or ""
        if ".processor." in layer:  # Older versions of diffusers kept adapters in the attention processor.
            layer = re.sub(r"\.to_out$", ".to_out.0", layer).replace(".processor.", ".")
        found = layers.setdefault(layer, {})
        role = "bias" if (role, match["adapter"]) == ("up", "bias") else role
        if role in found or (match["adapter"] == "bias" and role != "bias"):
            raise InputError(
                f"{key} is a second adapter's matrix, or not plain LoRA. Pass one plain adapter."
            )
        found[role] = tensors[key]
    return layers, differences


def _difference(key: str, owner: str, ends: tuple[str, ...], values: Tensor) -> Difference:
    if not values.is_floating_point() or values.is_meta:
        raise InputError(f"{key} holds no floats. Use an undamaged adapter.")
    return Difference(key, owner, ends, values.detach())


def _matrices(found: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    if missing := [role for role in ("down", "up") if role not in found]:
        raise InputError(f"its {missing[0]} matrix is missing. Use a complete adapter.")
    down, up = found["down"], found["up"]
    are_floats = down.is_floating_point() and up.is_floating_point() and not (down.is_meta or up.is_meta)
    if not are_floats or min(down.ndim, up.ndim) < 2 or not 0 < len(down) == math.prod(up.shape[1:]):
        raise InputError(
            f"its matrices, {list(down.shape)} and {list(up.shape)}, are not floats of one rank. "
            "Use an undamaged adapter."
        )
    if "alpha" in found and (found["alpha"].numel() != 1 or found["alpha"].is_complex()):
        raise InputError("its alpha is not one number. Use an undamaged adapter.")
    return down.detach(), up.detach().flatten(1)
