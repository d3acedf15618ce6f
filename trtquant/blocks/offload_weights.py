"""A block's tensors: where its modules hold them, their copies on the GPU, and whether they have changed.

Nothing here writes to a host tensor, since the source model shares its memory. A change that was made on the
GPU comes back as a new tensor.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.runtime import buffers

CPU = torch.device("cpu")
Table = dict[str, Any]
version: Callable[[Tensor], int] = attrgetter("_version")
put = dict.__setitem__
"""Bypasses a library's own ``_parameters`` class, which may quantize what it is given."""

_SMALL = 64 << 10
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


@contextmanager
def plain_mode() -> Iterator[None]:
    """Tensors that are made inside are of one kind for Dynamo's guards, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_memory(value: object) -> bool:
    """Whether this is a tensor that can be copied as bytes. Any other kind follows ``.to()`` as usual."""
    if not isinstance(value, Tensor) or value.is_meta or value.is_quantized or value.layout != torch.strided:
        return False
    return type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def tensors_in(block: nn.Module) -> list[tuple[Table, str, Tensor]]:
    """The parameters, buffers and plain tensor attributes, each with the dict and key that hold it."""
    tables: Iterator[Table] = (t for m in block.modules() for t in (m._parameters, m._buffers, vars(m)))
    return [(table, key, x) for table in tables for key, x in dict.items(table) if is_memory(x)]


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % buffers.ALIGNMENT


def like(model: Tensor, memory: Tensor, offset: int = 0) -> Tensor:
    """A contiguous tensor of the model's class, shape and dtype, ``offset`` bytes into ``memory``.

    To PyTorch it is no view: it has a storage and a version counter of its own, and keeps ``memory`` alive.
    """
    start = int(memory.storage_offset()) * memory.element_size() + offset
    storage = memory.untyped_storage()[start : start + model.nbytes]
    x: Tensor = torch.empty(0, dtype=model.dtype, device=memory.device)
    x.set_(storage, 0, model.shape, ())  # Without strides, it is contiguous.
    if type(model) is not Tensor:
        x = Tensor._make_subclass(type(model), x, False)
    vars(x).update(vars(model))
    return x


def host_copy(x: Tensor) -> Tensor:
    new = like(x, buffers.empty_bytes(x.nbytes, CPU))
    new.copy_(x)
    return new


def is_on_gpu(x: Tensor, device: torch.device) -> bool:
    """With the CPU in the GPU's place, every tensor counts as the host's."""
    return device != CPU and x.device == device


class Entries:
    """Tells whether a block still holds the same tensors and modules. Each call of a block asks."""

    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        self._tables = tuple(t for m in modules for t in (m._parameters, m._buffers, m._modules))
        # The values of many dicts in one call, which takes half the time of looking each of them up.
        self._values = gc.get_referents(*self._tables)
        self._states = tuple(map(vars, modules))
        self._count = sum(map(len, self._states))
        items = [(state, key, x) for state in self._states for key, x in state.items()]
        self._attributes = [(state, key, x) for state, key, x in items if is_memory(x)]
        self._unset = [(state, key) for state, key, x in items if x is None and key not in _OF_EVERY_MODULE]

    def are_same(self) -> bool:
        for state, key, x in self._attributes:
            if state.get(key) is not x:
                return False
        for state, key in self._unset:
            if (value := state.get(key)) is not None and is_memory(value):
                return False
        if sum(map(len, self._states)) != self._count:
            return False
        values = gc.get_referents(*self._tables)
        return len(values) == len(self._values) and all(map(is_, values, self._values))


class Versions:
    """Tells whether any of some tensors was written in place. Inference tensors keep no such count."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [x for x in tensors if _has_version(x)]
        self._versions = list(map(version, self._tensors))

    def are_same(self) -> bool:
        return list(map(version, self._tensors)) == self._versions

    def written(self) -> set[int]:
        """The ids of those that were."""
        return {id(x) for x, was in zip(self._tensors, self._versions, strict=True) if version(x) != was}


def _has_version(x: Tensor) -> bool:
    try:
        version(x)
    except RuntimeError:
        return False
    return True


class Weight:
    """One tensor, with every place that holds it. At rest those places hold ``shown``."""

    def __init__(self, host: Tensor) -> None:
        self.host = self.shown = host
        self.places: dict[tuple[int, str], Table] = {}
        self.must_stay = self.is_state()
        self.is_placed = False
        self.host_version = Versions(())
        self._copy: _Copy | None = None
        self._address = 0

    @property
    def nbytes(self) -> int:
        return padded(self.host.nbytes)

    @property
    def has_copy(self) -> bool:
        return self._copy is not None

    def is_state(self) -> bool:
        """Small statistics and counters are not streamed, since a block may write them at every call."""
        x = self.host
        is_number = x.is_floating_point() or x.is_complex() or x.numel() == 1
        return is_number and x.nbytes <= _SMALL and not isinstance(x, nn.Parameter)

    def is_packed(self) -> bool:
        """Whether this looks like a packed weight's codes, which nothing edits."""
        x = self.host
        return not (x.is_floating_point() or x.nbytes <= _SMALL or isinstance(x, nn.Parameter))

    def place(self, device: torch.device) -> None:
        """Puts it on the device until ``restore``. Memory that is already there is used as it is."""
        if self.is_placed:
            return
        x = self.host
        if is_on_gpu(x, device) and buffers.is_bindable(x, device) and not x.is_conj():
            new = like(x, x)
            if not (x.is_inference() or x.requires_grad) and x.stride() == new.stride():
                new = x
        else:
            self.host_version = Versions([x])
            self._copy = _Copy(x, device)
            new = self._copy.tensor
        self._show(new)
        self.is_placed, self._address = True, new.data_ptr()

    def evict(self) -> None:
        """Moves a tensor that came on the GPU to the host, from where it can be streamed."""
        self.host = host_copy(self.host)
        self._show(self.host)

    def restore(self) -> None:
        """Goes back to the host tensor, or to a new one if the copy on the device was changed."""
        if self.shown is not self.host and self.host_version.are_same():
            was_moved = self.shown.data_ptr() != self._address or self.shown.shape != self.host.shape
            if was_moved or (self._copy is not None and self._copy.was_written()):
                self.host = host_copy(self.shown)
        self._show(self.host)
        self.is_placed, self._copy, self.host_version = False, None, Versions(())

    def _show(self, new: Tensor) -> None:
        for (_, key), table in self.places.items():
            if table.get(key) is self.shown:
                put(table, key, new)
        self.shown = new


class _Copy:
    """A copy on the device. Its checksum shows a write through ``.data``, which the version does not."""

    def __init__(self, x: Tensor, device: torch.device) -> None:
        self._memory = buffers.empty_bytes(padded(max(x.nbytes, 1)), device)
        self.tensor = like(x, self._memory)
        self.tensor.copy_(x)
        self._stamp = self._stamped()  # Reading the sum also waits for the copy, so any stream may use it.

    def was_written(self) -> bool:
        return self._stamped() != self._stamp

    def _stamped(self) -> tuple[object, ...]:
        return version(self.tensor), self.tensor.stride(), self._memory.view(torch.int64).sum().item()


def weights_of(block: nn.Module, known: dict[int, Weight]) -> Sequence[Weight]:
    """The block's weights. ``known`` has those that were found before, by the id of ``shown``, and grows."""
    found: dict[int, Weight] = {}
    for table, key, x in tensors_in(block):
        if id(x) not in known:
            known[id(x)] = Weight(x)
        found[id(x)] = known[id(x)]
        found[id(x)].places[id(table), key] = table
    return list(found.values())
