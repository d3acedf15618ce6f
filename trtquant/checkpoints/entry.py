"""The tensors that a checkpoint holds for one layer, and what a method makes of them."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, QuantizedLayer
from trtquant.formats.assembly import FLOAT8_FORMATS, Shape, dims
from trtquant.formats.weight import SAME_CHECKPOINT
from trtquant.tensor_files import Checkpoint

WEIGHT_SCALE_KEYS = (
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "scale_weight",
    "weight_global_scale",
)
INPUT_SCALE_KEYS = ("input_scale", "scale_input", "activation_scale", "input_global_scale")
SCALE_KEYS = (*WEIGHT_SCALE_KEYS, "qweight", "weight_packed")
"""Any of these shows a quantized layer, though not who quantized it."""
LEGACY_MARKER = "scaled_fp8"


@dataclass
class Entry:
    """A method takes the tensors that it understands. The others are the module's own, or leftovers."""

    name: str
    """As in the file."""
    file: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """By what follows the layer's name in the key."""
    shape: Shape | None = None
    """The weight's, if a module gives it."""
    classes: Collection[str] = ("Linear",)
    """The names of that module's class and its bases."""

    is_tensor: bool = False
    """Whether the name is that of one tensor, which the entry calls its weight, and not of a layer."""
    unused: set[str] = field(default_factory=set)
    """The scales that, by the layer's format, are not applied. They stay among the tensors."""

    def key(self, suffix: str) -> str:
        return self.name + suffix.removeprefix("weight") if self.is_tensor else joined(self.name, suffix)

    def has(self, *suffixes: str) -> bool:
        return any(suffix in self.tensors for suffix in suffixes)

    @property
    def has_narrow_weight(self) -> bool:
        weight = self.tensors.get("weight")
        return weight is not None and weight.element_size() == 1 and weight.ndim > 1

    @property
    def has_codes(self) -> bool:
        weight = self.tensors.get("weight")
        is_codes = weight is not None and not (weight.is_floating_point() and weight.element_size() > 1)
        return is_codes or self.has("qweight", "weight_packed", "qzeros")

    def spelled(self, *suffixes: str) -> str:
        """Of one tensor's several names, the one that is here, or else the first."""
        return next(filter(self.has, suffixes), suffixes[0])

    def take(self, suffix: str, *, ndim: int | None = None) -> Tensor:
        if suffix not in self.tensors:
            raise InputError(f"the key {self.key(suffix)} is missing. Use a complete checkpoint.")
        tensor = self.tensors.pop(suffix)
        if ndim not in (None, tensor.ndim) or not tensor.numel():
            raise InputError(f"{suffix} has the wrong shape, {dims(tensor.shape)}. {SAME_CHECKPOINT}")
        return tensor

    def optional(self, suffix: str) -> Tensor | None:
        return self.take(suffix) if self.has(suffix) else None

    def scales(self, suffix: str) -> Tensor:
        tensor = self.take(suffix)
        if not tensor.is_floating_point():
            raise InputError(f"{suffix} is {tensor.dtype}, where scales are floats. {SAME_CHECKPOINT}")
        return tensor

    def scalar(self, suffix: str) -> Tensor:
        tensor = self.scales(suffix)
        if tensor.numel() != 1:
            raise InputError(f"{suffix} must be one number, but is {dims(tensor.shape)}. {SAME_CHECKPOINT}")
        if not math.isfinite(value := tensor.float().item()):
            raise InputError(f"{suffix} is {value}: NaN or infinite. Load an undamaged checkpoint.")
        return tensor.float().reshape(())

    def inputs(self, format: str, suffix: str = "input_scale") -> ActivationQuant:
        return ActivationQuant.calibrated(format, self.scalar(suffix))

    def matrix_shape(self, data: Tensor, per_item: int) -> Shape:
        """The module's, or else that of a matrix with this many codes to each item of its rows."""
        return self.shape or (*data.shape[:-1], data.shape[-1] * per_item)


@dataclass(frozen=True)
class Stored:
    layer: QuantizedLayer | None
    """None where only the output is quantized."""
    output: ActivationQuant | None = None


Reader = Callable[[Entry], Stored]


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def split_key(key: str) -> tuple[str, str]:
    """The layer, and the rest: "a.b" and "weight.absmax"."""
    layer, found, rest = f".{key}".rpartition(".weight.")
    return (layer[1:], f"weight.{rest}") if found else key.rpartition(".")[::2]


def entries_of(checkpoint: Checkpoint) -> dict[str, Entry]:
    tensors, entries = checkpoint.tensors, dict[str, Entry]()
    # Such as MultiheadAttention's in_proj_weight. Each is taken for a layer's weight.
    named_otherwise = {
        key.removesuffix(sign) for key in tensors for sign in (".absmax", "._scale") if key.endswith(sign)
    }
    named_otherwise |= {
        key
        for key, t in tensors.items()
        if t.dtype in FLOAT8_FORMATS and t.ndim > 1 and not re.search(r"(scale|zero_point|_data)[^.]*$", key)
    }
    named_otherwise = {key for key in named_otherwise if split_key(key)[1] != "weight"}
    for key, tensor in tensors.items():
        name, suffix = split_key(key)
        whole = next(
            (start for start in (key, name, name.rpartition(".")[0]) if start in named_otherwise), None
        )
        if whole is not None:
            name, suffix = whole, "weight" + key.removeprefix(whole)
        if suffix != LEGACY_MARKER:
            entry = entries.setdefault(name, Entry(name, checkpoint.homes[key], is_tensor=whole is not None))
            entry.tensors[suffix] = tensor
    return entries


def keys_in(checkpoint: Checkpoint) -> set[str]:
    """With a plain weight's key for each layer that keeps its weight under other keys."""
    parts = (part for part in map(split_key, checkpoint.tensors) if part[1] not in WEIGHT_SCALE_KEYS)
    return {*checkpoint.tensors, *(joined(name, "weight") for name, suffix in parts if "weight" in suffix)}
