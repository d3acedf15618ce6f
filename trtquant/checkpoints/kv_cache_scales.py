"""Reads a checkpoint's KV cache scales (``k_scale``, ``v_scale``), and applies them in attention."""

import math
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trtquant.checkpoints.contents import Contents, naming_file_and_layer
from trtquant.checkpoints.layer_tensors import SavedLayer, joined
from trtquant.checkpoints.quantization_config import Config
from trtquant.core.errors import InputError
from trtquant.core.wording import some
from trtquant.formats import ActivationQuant
from trtquant.ops import modules
from trtquant.ops.planning import PlannedActivation

_IMPLEMENTATION = "trtquant_sdpa"
_KEY = re.compile(
    r"(?P<attention>.*?)\.?(?:[qkv]_proj\.(?=[qkv]_))?(?P<role>[qkv]|kv)_(?P<part>scale|zero_point|bias)"
)
_ROLES = {"q": "query", "k": "key", "v": "value"}


class CacheScales:
    def __init__(self, contents: Contents) -> None:
        """Removes the cache's scales from ``contents``, so that they are not seen as extra tensors."""
        self._config = contents.description.config
        self._scales: dict[str, dict[str, float]] = {}
        self._is_single_scale = True
        for saved in contents.saved_layers.values() if self._config else ():
            for suffix in [key for key in saved.tensors if key.startswith(("q_", "k_", "v_", "kv_"))]:
                found = _KEY.fullmatch(joined(saved.name, suffix))
                # Outside a projection, q_bias is an ordinary parameter of some models.
                if found and (found["part"] != "bias" or saved.name.endswith("_proj")):
                    with naming_file_and_layer(saved):
                        self._take(saved, suffix, found)

    def _take(self, saved: SavedLayer, suffix: str, found: re.Match[str]) -> None:
        values = saved.take(suffix).float()
        scales = self._scales.setdefault(found["attention"], {})
        if found["part"] != "scale":
            self._is_single_scale &= not values.any()
        elif not 0 <= values.min() <= values.max() < math.inf:
            raise InputError(f"{suffix} is NaN, infinite or negative. Load an undamaged checkpoint.")
        else:
            self._is_single_scale &= values.numel() == 1
            scales |= {_ROLES[role]: values.max().item() for role in found["role"]}

    def apply(self, model: nn.Module, rename: Callable[[str], str]) -> list[str]:
        """Adds the quantizers to the model, or returns a note that says why not. It never raises."""
        if not self._scales or self._config is None:
            return []
        layers = dict(model.named_modules())
        names = {
            name: rename(f"{name}.k_proj.weight").removesuffix(".k_proj.weight") for name in self._scales
        }
        configs = [getattr(layers.get(name), "config", None) for name in names.values()]
        if not (self._is_single_scale and _is_fp8(self._config)):
            reason = "the cache's format is not FP8 with a single scale"
        elif any(getattr(config, "_attn_implementation", None) != "sdpa" for config in configs):
            reason = "the model does not use transformers' sdpa attention"
        else:
            _register()
            for (stored, name), config in zip(names.items(), configs, strict=True):
                for role, scale in self._scales[stored].items():
                    planned = PlannedActivation(
                        f"{name}.{role}", self._config.method, ActivationQuant.calibrated("fp8", scale)
                    )
                    layers[name].add_module(f"{modules.HOLDER}{role}_quantizer", modules.Quantize(planned))
                config._attn_implementation = _IMPLEMENTATION  # type: ignore[union-attr]
            return []
        return [
            f"{some(list(names.values()))}: k_scale and v_scale are not applied, since {reason}. Keys and "
            "values stay unquantized."
        ]


def _is_fp8(config: Config) -> bool:
    scheme = config.data.get("kv_cache_quant_algo") or config.data.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        return scheme.get("type") == "float" and scheme.get("num_bits") == 8 and not scheme.get("dynamic")
    return scheme in ("FP8", "static")


def _register() -> None:
    transformers = sys.modules["transformers"]
    masks = transformers.AttentionMaskInterface
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
    masks.register(_IMPLEMENTATION, masks()["sdpa"])


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """transformers' sdpa attention, with its operands quantized first.

    Quantizing keys and values as they leave the cache gives the same result as quantizing them as they enter
    it.
    """
    operands = {"query": query, "key": key, "value": value}
    for role, x in operands.items():
        if (quantizer := module._modules.get(f"{modules.HOLDER}{role}_quantizer")) is not None:
            operands[role] = quantizer(x)
    sdpa = sys.modules["transformers"].AttentionInterface()["sdpa"]
    return sdpa(module, *operands.values(), *args, **kwargs)
