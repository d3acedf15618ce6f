"""Puts a checkpoint into a module. Everything is checked before anything is changed."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trtquant import modules, readers
from trtquant.checkpoints import naming
from trtquant.checkpoints.contents import FOR_THIS_MODEL, Contents, naming_file_and_layer, unknown_key
from trtquant.checkpoints.entry import Entry, Stored, joined, split_key
from trtquant.errors import InputError, about
from trtquant.formats import QuantizedLayer, cutting
from trtquant.formats.assembly import FLOAT8_FORMATS, Shape, dims
from trtquant.readers.found import Around, Packed, derives_from
from trtquant.report import some


@dataclass(frozen=True)
class Options:
    prefix: str | None = None
    split: naming.Split = field(default_factory=dict)
    dtype: torch.dtype | None = None
    rename: Callable[[str], str] = str
    """From the file's key, less the prefix, to the module's."""
    allows_extras: bool = False
    """Whether tensors that the module has no place for get a note, and not an error."""


class Filling:
    def __init__(self, contents: Contents, root: nn.Module, options: Options) -> None:
        self.contents, self.root, self.options = contents, root, options
        self.layers = dict(root.named_modules(remove_duplicate=False))
        self.slots = _slots(self.layers)
        self.dense: dict[str, Tensor] = {}
        self.packed: dict[str, Stored] = {}
        self.extras: list[str] = []
        self.notes: list[str] = []
        self._edits: list[Callable[[], object]] = []

    def check(self) -> None:
        with about(self.contents.checkpoint.path):
            prefix = self._prefix()
        for name, entry in self.contents.entries.items():
            if f"{name}.".startswith(prefix) and entry.tensors:
                with naming_file_and_layer(entry):
                    self._place(entry, f"{name}.".removeprefix(prefix)[:-1])
        with about(self.contents.checkpoint.path):
            self._share_tied()
            self._refuse_leftovers()
            self._plan_edits()

    def apply(self) -> None:
        for edit in self._edits:
            edit()

    def _prefix(self) -> str:
        entries, given = self.contents.entries, self.options.prefix
        if given is None:
            keys = {
                joined(name, "weight") for name in self.contents.readers
            } | self.contents.checkpoint.tensors.keys()
            return naming.prefix_of(
                self.slots.keys() | naming.fused_keys(self.slots, self.options.split), keys
            )
        prefix = given and f"{given.rstrip('.')}."
        if not any(f"{name}.".startswith(prefix) for name in entries):
            raise InputError(
                f"no key starts with {prefix}. It has {some(list(entries))}. Correct the prefix."
            )
        return prefix

    def _targets(self, name: str) -> list[str]:
        renamed = split_key(self.options.rename(joined(name, "weight")))[0]
        return naming.parts_of(renamed, self.layers, self.options.split)

    def _place(self, entry: Entry, name: str) -> None:
        targets = self._targets(name)
        is_quantized = (
            entry.name in self.contents.readers and bool(targets) and not self._is_own(entry, targets[0])
        )
        if is_quantized:
            self._place_packed(entry, targets)
        if len(targets) > 1:
            self.notes.append(
                f"Each {name.rpartition('.')[2]} of the checkpoint is split by rows into "
                + ", ".join(t.rpartition(".")[2] for t in targets)
                + "."
            )
        for suffix, tensor in entry.tensors.items():
            keys = (
                [joined(target, suffix) for target in targets]
                if len(targets) > 1
                else [self.options.rename(joined(name, suffix))]
            )
            if all(key in self.slots for key in keys) and not (suffix == "weight" and keys[0] in self.packed):
                self._place_dense(suffix, tensor, keys)
            elif is_quantized and not (suffix == "bias" and not tensor.float().any()):  # GPTQ writes zeros.
                raise unknown_key(joined(entry.name, suffix))
            elif not is_quantized and not (
                name == entry.name and naming.is_other_model(joined(name, suffix))
            ):
                self.extras.append(joined(entry.name, suffix))

    def _is_own(self, entry: Entry, target: str) -> bool:
        """Whether the module keeps codes and scales as plain tensors, under the same names."""
        slots = [(self.slots.get(joined(target, suffix)), tensor) for suffix, tensor in entry.tensors.items()]
        return entry.has_narrow_weight and all(
            slot is not None and slot.element_size() == 1
            for slot, tensor in slots
            if tensor.element_size() == 1
        )

    def _place_packed(self, entry: Entry, targets: list[str]) -> None:
        shapes = [self._shape(target) for target in targets]
        if len(shapes) > 1 and (None in shapes or len({shape and shape[1:] for shape in shapes}) > 1):
            raise InputError(
                f"{some(targets, 4)} differ in width, so they cannot be its parts. {FOR_THIS_MODEL}"
            )
        heights = [shape[0] if shape else 0 for shape in shapes]
        entry.shape = shapes[0] and (sum(heights), *shapes[0][1:])
        entry.classes = {cls.__name__ for cls in type(self.layers[targets[0]]).__mro__}
        stored = self.contents.read(entry)
        if stored.layer is not None and not entry.shape:
            raise InputError(f"it is quantized, but the module has no weight there. {FOR_THIS_MODEL}")
        for target, stop, height in zip(targets, itertools.accumulate(heights), heights, strict=True):
            layer = stored.layer
            if layer is not None:
                weight = (
                    layer.weight if len(targets) == 1 else cutting.rows(layer.weight, stop - height, stop)
                )
                layer = dataclasses.replace(layer, name=target or "model", weight=weight)
                self._claim(joined(target, "weight"))
            self.packed[joined(target, "weight" if layer else "output")] = Stored(layer, stored.output)

    def _shape(self, target: str) -> Shape | None:
        if (slot := self.slots.get(joined(target, "weight"))) is None:
            return None
        return tuple(slot.shape)[:: -1 if _is_conv1d(self.layers[target]) else 1]

    def _place_dense(self, suffix: str, tensor: Tensor, keys: list[str]) -> None:
        slots = [self.slots[key] for key in keys]
        shape = tuple(slots[0].shape) if len(keys) == 1 else (sum(map(len, slots)), *slots[0].shape[1:])
        if tensor.shape != shape and not tensor.numel() == torch.Size(shape).numel() == 1:
            raise InputError(
                f"{suffix} has the shape {dims(tensor.shape)} in the file, and {dims(shape)} in the module. "
                + FOR_THIS_MODEL
            )
        is_float = tensor.is_floating_point() and (
            tensor.element_size() > 1 or tensor.dtype in FLOAT8_FORMATS
        )
        if slots[0].is_floating_point() and not is_float and tensor.dtype != slots[0].dtype:
            raise InputError(f"{suffix} is {tensor.dtype}, where the module has floats. {FOR_THIS_MODEL}")
        parts = [tensor.view(shape)] if len(keys) == 1 else tensor.split([len(slot) for slot in slots])
        for key, slot, part in zip(keys, slots, parts, strict=True):
            self._claim(key)
            value = self.dense[key] = part.to(_device(slot), self._dtype(slot))
            if value.dtype == torch.float16 != part.dtype and not value.isinf().equal(
                part.float().isinf().to(value.device)
            ):
                raise InputError(f"{suffix} has values too large for float16. Use bfloat16 or float32.")

    def _claim(self, key: str) -> None:
        if key in self.dense or key in self.packed:
            raise InputError(f"another key of the file also gives {key}. Keep one of them.")

    def _dtype(self, slot: Tensor) -> torch.dtype:
        if slot.dtype in FLOAT8_FORMATS or not slot.is_floating_point():
            return slot.dtype
        return self.options.dtype or slot.dtype

    def _share_tied(self) -> None:
        """A file holds a tied weight once, or as copies. Either way the engine should hold it once."""
        first: dict[int, str] = {}
        for key in (*self.dense, *self.packed):
            if key in self.slots:
                first.setdefault(id(self.slots[key]), key)
        for key, slot in self.slots.items():
            other = first.get(id(slot), key)
            if other in self.dense and key not in self.packed:
                if key not in self.dense or (key != other and self.dense[key].equal(self.dense[other])):
                    self.dense[key] = self.dense[other]
            elif other in self.packed and key not in self.dense:
                self.packed.setdefault(key, self.packed[other])

    def _refuse_leftovers(self) -> None:
        missing = [key for key in self.slots if key not in self.dense and key not in self.packed]
        missing = [
            key for key in missing if not key.endswith("num_batches_tracked") or self.slots[key].is_meta
        ]
        quantized = tuple(
            f"{name}."
            for name in self.contents.readers
            if name and not self.contents.entries[name].has("weight")
        )
        if missing:
            others = f" It has {some(self.extras)} instead." if self.extras else ""
            hint = " A fused layer with an unusual name needs split=." if self.extras else ""
            raise InputError(f"the key {some(missing)} is missing.{others} {FOR_THIS_MODEL}{hint}")
        for key in self.extras:
            if key.startswith(quantized) and split_key(key)[0] not in self.contents.readers:
                raise unknown_key(key)
        if self.extras and not self.options.allows_extras:
            raise InputError(
                f"the module has no place for {some(self.extras)}. {FOR_THIS_MODEL} If the file holds "
                "several models, choose one with prefix=."
            )
        if self.extras:
            self.notes.append(f"{some(self.extras)}: in the checkpoint, but not part of the model.")

    def _plan_edits(self) -> None:
        wrapped: dict[int, nn.Parameter] = {}
        for key, value in self.dense.items():
            name, attribute = key.rpartition(".")[::2]
            owner, slot = self.layers[name], self.slots[key]
            if isinstance(slot, nn.Parameter):
                parameter = wrapped.setdefault(id(value), nn.Parameter(value, slot.requires_grad))
                self._edits.append(functools.partial(owner._parameters.__setitem__, attribute, parameter))
            else:
                self._edits.append(functools.partial(owner._buffers.__setitem__, attribute, value))
        owners = {
            self.layers[split_key(key)[0]]: (split_key(key)[0], stored) for key, stored in self.packed.items()
        }
        for owner, (name, stored) in owners.items():
            with about(name or "the top level"):
                self._plan_layer(owner, name, stored)

    def _plan_layer(self, owner: nn.Module, name: str, stored: Stored) -> None:
        layer, inputs = stored.layer, None
        if layer is not None:
            slot = self.slots[joined(name, "weight")]
            if isinstance(owner, nn.Embedding) or slot.ndim != 2:
                inputs = None if isinstance(owner, nn.Embedding) else layer.activation
                layer = _without_inputs(layer)
            dtype = self._dtype(slot) if slot.element_size() > 1 else self.options.dtype or torch.bfloat16
            packed = Packed(layer, dtype)
            holder = modules.PackedWeight(
                packed.for_own_forward() if type(owner) is nn.Linear else packed, None
            )
            holders = {"weight": holder.to(_device(slot))}
            self._edits.append(
                functools.partial(modules.install, owner, holders, nn.Linear if _is_conv1d(owner) else None)
            )
        if inputs is not None or stored.output is not None:
            around = Around(layer.source if layer else "quanto", inputs, stored.output)
            self._edits.append(functools.partial(modules.surround, owner, name or "model", around, None))


def _slots(layers: dict[str, nn.Module]) -> dict[str, Tensor]:
    """What a state dict would hold."""
    slots = {}
    for name, module in layers.items():
        is_quantized = isinstance(module, modules.PackedWeight | modules.Quantize) or any(
            derives_from(type(module), *library) for library in _QUANTIZED_CLASSES
        )
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_quantized = is_quantized or readers.is_packed(tensor)
            if tensor is not None and attribute not in module._non_persistent_buffers_set:
                slots[joined(name, attribute)] = tensor
        if is_quantized:
            raise InputError(f"{name or 'the module'} is quantized already. Load into a new, plain module.")
    return slots


_QUANTIZED_CLASSES = (("optimum.quanto", "QModuleMixin"), ("modelopt", "TensorQuantizer"))


def _without_inputs(layer: QuantizedLayer) -> QuantizedLayer:
    if layer.multiplier is not None and len(layer.weight.shape) != 2:
        raise InputError(
            "trtquant applies a pre-quant scale only to a linear layer. Leave this one unquantized."
        )
    return dataclasses.replace(layer, activation=None)


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer. Its weight is transposed, but every library saves it quantized as nn.Linear's."""
    return derives_from(type(module), "transformers", "Conv1D")


def _device(slot: Tensor) -> torch.device:
    return torch.device("cpu") if slot.is_meta else slot.device
