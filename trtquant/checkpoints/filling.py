"""Matches a checkpoint's layers with a module's. It checks everything, and changes nothing."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from trtquant.checkpoints import leftovers, naming, scaled_activation
from trtquant.checkpoints.contents import FOR_THIS_MODEL, Contents, naming_file_and_layer
from trtquant.checkpoints.entry import Entry, Stored, joined, split_key
from trtquant.checkpoints.leftovers import Leftover
from trtquant.checkpoints.skeleton import WEIGHT_NAMES, Edit, Skeleton
from trtquant.errors import InputError, about
from trtquant.formats import cutting
from trtquant.formats.assembly import FLOAT8_FORMATS, dims
from trtquant.report import some


class Filling:
    def __init__(self, contents: Contents, skeleton: Skeleton, names: naming.Names) -> None:
        self.contents, self.skeleton = contents, skeleton
        self.rename: Callable[[str], str] = lambda key: skeleton.spelled(names.rename(key))
        self.split, self.orders = names.split, names.orders
        self.slots = skeleton.slots
        self.dense: dict[str, Tensor] = {}
        self.packed: dict[str, Stored] = {}
        self.wrappers: list[Edit] = []
        self.leftovers: list[Leftover] = []
        self.notes: list[str] = []
        self.left_out: list[str] = []
        """The notes on tensors that are not loaded."""

    def edits(self, ignore: Collection[str]) -> list[Edit]:
        branches = set()
        for name, entry in self.contents.entries.items():
            count = len(self.dense) + len(self.packed)
            with naming_file_and_layer(entry):
                self._place(entry, f"{name}.".removeprefix(self.contents.prefix)[:-1])
            if len(self.dense) + len(self.packed) > count:
                branches.add(self._branch(entry.key("weight")))
        with about(self.contents.checkpoint.path):
            self._share_tied()
            self._refuse_missing()
            found = (
                dataclasses.replace(left, has_branch=self._branch(left.key) in branches - {""})
                for left in self.leftovers
            )
            self.left_out = leftovers.notes_on(found, self.skeleton.layers[""], ignore)
            # A module that is registered under two names is edited once.
            once = {(self.skeleton.owner(key), key.rpartition(".")[2]): key for key in self.packed}
            packed = (self.skeleton.packed_edits(key, self.packed[key]) for key in once.values())
            return [*self.skeleton.dense_edits(self.dense), *itertools.chain(*packed), *self.wrappers]

    def _branch(self, key: str) -> str:
        """The top-level module in the file's own names, or nothing for a tensor of the root."""
        top, dot, _ = key.removeprefix(self.contents.prefix).partition(".")
        return top if dot else ""

    def _place(self, entry: Entry, name: str) -> None:
        def keys_of(suffix: str) -> list[str]:
            if entry.is_tensor and suffix == "weight":
                return [self.rename(name)]
            return (
                [joined(part, suffix) for part in parts]
                if len(parts) > 1
                else [self.rename(joined(name, suffix))]
            )

        layer = split_key(self.rename(joined(name, "weight")))[0]
        parts = naming.parts_of(layer, self.skeleton.layers, self.split) if entry.tensors else []
        if len(parts) > 1:
            names = ", ".join(part.rpartition(".")[2] for part in parts)
            self.notes.append(
                f"Each {name.rpartition('.')[2]} of the checkpoint is split by rows into {names}."
            )
        has_place = keys_of("weight")[0] in self.slots if entry.is_tensor else bool(parts)
        is_quantized = has_place and entry.name in self.contents.readers and not self._is_own(entry, keys_of)
        weight = entry.spelled(*WEIGHT_NAMES)
        has_layer = is_quantized or (entry.has(weight) and keys_of(weight)[0] in self.slots)
        if is_quantized:
            self._place_packed(entry, keys_of("weight"))
        for suffix, tensor in entry.tensors.items():
            keys = keys_of(suffix)
            if all(key in self.slots for key in keys):
                self._place_dense(suffix, tensor, keys)
            elif self._is_awq and (edit := scaled_activation.edit_for(keys[0], tensor, self.skeleton)):
                self.wrappers.append(edit)
            else:
                state = is_quantized, suffix in entry.unused, has_layer
                self.leftovers.append(Leftover(entry.key(suffix), keys[0], tensor, *state))

    @property
    def _is_awq(self) -> bool:
        config = self.contents.description.config
        return config is not None and config.method == "awq"

    def _is_own(self, entry: Entry, keys_of: Callable[[str], list[str]]) -> bool:
        """Whether the module keeps the codes and their scales as plain tensors, under the same names."""
        slots = {suffix: self.slots.get(keys_of(suffix)[0]) for suffix in entry.tensors}
        if not entry.has_narrow_weight or any(slot is None for slot in slots.values()):
            return False
        weight = self.slots[keys_of("weight")[0]]
        return weight.element_size() == 1 and (
            not weight.is_floating_point() or bool(slots.keys() - {"weight", "bias"})
        )

    def _place_packed(self, entry: Entry, keys: list[str]) -> None:
        shapes = [self.skeleton.packed_shape(key) for key in keys]
        if len(shapes) > 1 and (None in shapes or len({shape and shape[1:] for shape in shapes}) > 1):
            raise InputError(
                f"{some(keys, 4)} differ in width, so they cannot be its parts. {FOR_THIS_MODEL}"
            )
        heights = [shape[0] if shape else 0 for shape in shapes]
        entry.shape = shapes[0] and (sum(heights), *shapes[0][1:])
        entry.classes = {cls.__name__ for cls in type(self.skeleton.owner(keys[0])).__mro__}
        stored = self.contents.read(entry)
        if stored.layer is not None and not entry.shape:
            raise InputError(f"it is quantized, but the module has no weight there. {FOR_THIS_MODEL}")
        if stored.layer is not None and (order := self.orders.get(keys[0])):
            weight = cutting.rearranged(stored.layer.weight, _rows_in(order, sum(heights)))
            stored = Stored(dataclasses.replace(stored.layer, weight=weight), stored.output)
        for key, stop, height in zip(keys, itertools.accumulate(heights), heights, strict=True):
            if (layer := stored.layer) is None:
                self.packed[f"{key}'s output"] = stored
                continue
            self._claim(key)
            weight = layer.weight if len(keys) == 1 else cutting.rows(layer.weight, stop - height, stop)
            name = f".{key}".removesuffix(".weight")[1:] or "model"
            self.packed[key] = Stored(dataclasses.replace(layer, name=name, weight=weight), stored.output)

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
        if order := self.orders.get(keys[0]):
            tensor = tensor[_rows_in(order, len(tensor))]
        parts = [tensor.view(shape)] if len(keys) == 1 else tensor.split([len(slot) for slot in slots])
        for key, part in zip(keys, parts, strict=True):
            self._claim(key)
            value = self.dense[key] = self.skeleton.converted(key, part)
            if (
                value.dtype == torch.float16 != part.dtype
                and value.isinf().sum() > part.float().isinf().sum()
            ):
                raise InputError(f"{suffix} has values too large for float16. Use bfloat16 or float32.")

    def _claim(self, key: str) -> None:
        if key in self.dense or key in self.packed:
            raise InputError(f"another key of the file also gives {key}. Keep one of them.")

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

    def _refuse_missing(self) -> None:
        absent = (key for key in self.slots if key not in self.dense and key not in self.packed)
        if missing := [
            key for key in absent if not key.endswith("num_batches_tracked") or self.slots[key].is_meta
        ]:
            keys = some([self.contents.prefix + key for key in missing])
            extras = some([left.key for left in self.leftovers])
            hint = extras and f" It has {extras}: a fused layer with an unusual name needs split=."
            raise InputError(f"the key {keys} is missing. {FOR_THIS_MODEL}{hint}")


def _rows_in(order: Sequence[int], height: int) -> Tensor:
    return torch.arange(height).view(len(order), -1)[list(order)].flatten()
