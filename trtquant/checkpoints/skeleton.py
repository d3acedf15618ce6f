"""The module that a checkpoint goes into: the places that it has, and the edits that fill them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from trtquant import modules, readers
from trtquant.checkpoints.entry import Stored, joined
from trtquant.errors import InputError
from trtquant.formats.assembly import FLOAT8_FORMATS, Shape
from trtquant.readers.found import Around, Packed, derives_from, is_conv1d

Edit = Callable[[], object]
"""It cannot fail."""

WEIGHT_NAMES = ("weight", "scale", "gamma")
_NORM_NAMES = (WEIGHT_NAMES, ("bias", "beta"))
_QUANTIZED_CLASSES = (("optimum.quanto", "QModuleMixin"), ("modelopt", "TensorQuantizer"))


class Skeleton:
    def __init__(self, root: nn.Module, dtype: torch.dtype | None) -> None:
        self.layers: dict[str, nn.Module] = dict(root.named_modules(remove_duplicate=False))
        self.slots = {key: slot for name, layer in self.layers.items() for key, slot in _slots(name, layer)}
        """What a state dict would hold."""
        self._dtype = dtype

    def owner(self, key: str) -> nn.Module:
        return self.layers[key.rpartition(".")[0]]

    def spelled(self, key: str) -> str:
        """A norm's vectors have several names."""
        name, _, attribute = key.rpartition(".")
        others = [joined(name, other) for names in _NORM_NAMES if attribute in names for other in names]
        vectors = (other for other in others if other in self.slots and self.slots[other].ndim == 1)
        weight = self.slots.get(joined(name, "weight"))
        is_norm = weight is None or weight.ndim == 1
        return next(vectors, key) if is_norm and key not in self.slots else key

    def device(self, key: str) -> torch.device:
        return _device(self.slots[key])

    def packed_shape(self, key: str) -> Shape | None:
        if key not in self.slots:
            return None
        return tuple(self.slots[key].shape)[:: -1 if is_conv1d(self.owner(key)) else 1]

    def converted(self, key: str, tensor: Tensor) -> Tensor:
        slot = self.slots[key]
        is_wide_float = slot.is_floating_point() and slot.dtype not in FLOAT8_FORMATS
        return tensor.to(_device(slot), (self._dtype if is_wide_float else None) or slot.dtype)

    def dense_edits(self, values: Mapping[str, Tensor]) -> Iterator[Edit]:
        """Keys with the same tensor stay tied."""
        parameters: dict[int, nn.Parameter] = {}
        for key, value in values.items():
            owner, slot, attribute = self.owner(key), self.slots[key], key.rpartition(".")[2]
            if isinstance(slot, nn.Parameter):
                parameter = parameters.setdefault(id(value), nn.Parameter(value, slot.requires_grad))
                yield functools.partial(owner._parameters.__setitem__, attribute, parameter)
            else:
                yield functools.partial(owner._buffers.__setitem__, attribute, value)

    def packed_edits(self, key: str, stored: Stored) -> Iterator[Edit]:
        owner, (name, _, attribute) = self.owner(key), key.rpartition(".")
        layer, inputs = stored.layer, None
        if layer is not None:
            slot = self.slots[key]
            if isinstance(owner, nn.Embedding) or slot.ndim != 2:  # No linear op will quantize the input.
                if layer.multiplier is not None:
                    raise InputError(
                        f"{key}: a pre-quant scale needs a linear layer. Leave this one unquantized."
                    )
                inputs = None if isinstance(owner, nn.Embedding) else layer.activation
                layer = dataclasses.replace(layer, activation=None)
            packed = Packed(
                layer, self._dtype or (slot.dtype if slot.element_size() > 1 else self._usual_dtype())
            )
            packed = packed.for_own_forward() if type(owner) is nn.Linear else packed
            holder = modules.PackedWeight(packed, None)
            holders = {attribute: holder if layer.weight.codes.is_meta else holder.to(_device(slot))}
            yield functools.partial(modules.install, owner, holders, nn.Linear if is_conv1d(owner) else None)
        if inputs is not None or stored.output is not None:
            around = Around(layer.source if layer else "quanto", inputs, stored.output)
            yield functools.partial(modules.surround, owner, name or "model", around, None)

    def _usual_dtype(self) -> torch.dtype:
        floats = (
            slot.dtype for slot in self.slots.values() if slot.is_floating_point() and slot.element_size() > 1
        )
        return next(floats, torch.bfloat16)


def _slots(name: str, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    tensors = {key: t for key, t in (*module._parameters.items(), *module._buffers.items()) if t is not None}
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise InputError(f"{name or 'the module'} is lazy, and has no shape yet. Run the module once first.")
    if (
        isinstance(module, modules.PackedWeight | modules.Quantize)
        or any(derives_from(type(module), *library) for library in _QUANTIZED_CLASSES)
        or any(map(readers.is_packed, tensors.values()))
    ):
        raise InputError(f"{name or 'the module'} is quantized already. Load into a new, plain module.")
    for attribute, tensor in tensors.items():
        if attribute not in module._non_persistent_buffers_set:
            yield joined(name, attribute), tensor


def _device(slot: Tensor) -> torch.device:
    return torch.device("cpu") if slot.is_meta else slot.device
