"""The scales with which a checkpoint quantizes attention's keys and values for the cache."""

import math
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from trtquant import modules
from trtquant.checkpoints.contents import Contents, naming_file_and_layer
from trtquant.checkpoints.description import Config
from trtquant.checkpoints.entry import Entry, joined
from trtquant.errors import InputError
from trtquant.formats import ActivationQuant
from trtquant.planning import PlannedActivation
from trtquant.report import some

_IMPLEMENTATION = "trtquant_sdpa"
_KEY = re.compile(
    r"(?P<attention>.*?)\.?(?:[qkv]_proj\.(?=[qkv]_))?(?P<role>[qkv]|kv)_(?P<part>scale|zero_point|bias)"
)
_ROLES = {"q": "query", "k": "key", "v": "value"}


class CacheScales:
    def __init__(self, contents: Contents) -> None:
        """Takes them out of the contents."""
        self._config = contents.description.config
        self._scales: dict[str, dict[str, float]] = {}
        self._is_plain = True
        for entry in contents.entries.values() if self._config else ():
            for suffix in list(entry.tensors):
                found = (
                    _KEY.fullmatch(joined(entry.name, suffix)) if re.match("([qkv]|kv)_", suffix) else None
                )
                # Some models have a q_bias of their own, though not in a projection.
                if found and (found["part"] != "bias" or entry.name.endswith("_proj")):
                    with naming_file_and_layer(entry):
                        self._take(entry, suffix, found)

    def _take(self, entry: Entry, suffix: str, found: re.Match[str]) -> None:
        values = entry.take(suffix).float()
        scales = self._scales.setdefault(found["attention"], {})
        if found["part"] != "scale":
            self._is_plain &= not values.any()
        elif not 0 <= values.min() <= values.max() < math.inf:
            raise InputError(f"{suffix} is NaN, infinite or negative. Load an undamaged checkpoint.")
        else:
            self._is_plain &= values.numel() == 1
            scales |= {_ROLES[role]: values.max().item() for role in found["role"]}

    def apply(self, model: nn.Module, rename: Callable[[str], str]) -> list[str]:
        """Returns notes for the report. It cannot fail."""
        if not self._scales or self._config is None:
            return []
        layers = dict(model.named_modules())
        names = {
            name: rename(f"{name}.k_proj.weight").removesuffix(".k_proj.weight") for name in self._scales
        }
        configs = [getattr(layers.get(name), "config", None) for name in names.values()]
        if not (self._is_plain and _is_fp8(self._config)):
            reason = "the cache's format is not FP8 under one scale"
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
        return (scheme.get("type"), scheme.get("num_bits"), bool(scheme.get("dynamic"))) == (
            "float",
            8,
            False,
        )
    return scheme in ("FP8", "static")


def _register() -> None:
    transformers = sys.modules["transformers"]
    masks = transformers.AttentionMaskInterface
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
    masks.register(_IMPLEMENTATION, masks()["sdpa"])


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Rounding what comes from the cache gives what rounding on the way in would."""
    operands = {"query": query, "key": key, "value": value}
    for role, x in operands.items():
        if (quantizer := module._modules.get(f"{modules.HOLDER}{role}_quantizer")) is not None:
            operands[role] = quantizer(x)
    return sys.modules["transformers"].AttentionInterface()["sdpa"](
        module, *operands.values(), *args, **kwargs
    )
