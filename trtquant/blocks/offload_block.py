"""One block's weights on a device: those that stay there, and those that come for each call."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.blocks import offload_weights as weights
from trtquant.blocks.offload_copies import Conveyor, Lane, Transfer
from trtquant.blocks.offload_weights import Entries, Versions, Weight


class Cargo:
    """The weights that travel for one block, with their tensors in each lane, which are made once."""

    def __init__(self, travelling: Sequence[Weight], lanes: Sequence[Lane]) -> None:
        self.weights, self.hosts = travelling, [weight.host for weight in travelling]
        *offsets, nbytes = itertools.accumulate((weight.nbytes for weight in travelling), initial=0)
        # These stay as they are when ``.data`` is assigned, which may happen while the thread reads them.
        sources = [x.detach() for x in self.hosts]

        def inside(memory: Tensor) -> list[Tensor]:
            return [weights.like(x, memory, offset) for x, offset in zip(self.hosts, offsets, strict=True)]

        self.transfers = [
            Transfer(sources, inside(lane.pinned), lane.pinned[:nbytes], lane.slot[:nbytes]) for lane in lanes
        ]
        self.views = [inside(lane.slot) for lane in lanes]
        self.view_versions = [Versions(views) for views in self.views]
        self._versions, self._addresses = Versions(self.hosts), [x.data_ptr() for x in self.hosts]
        kept = [i for i, x in enumerate(self.hosts) if isinstance(x, nn.Parameter)]
        self._parameters = [self.hosts[i] for i in kept], [sources[i] for i in kept]

    def is_current(self) -> bool:
        """Whether no host tensor was written in place, or given other ``.data``."""
        return (
            self._versions.are_same()
            and list(map(Tensor.data_ptr, self.hosts)) == self._addresses
            and all(map(Tensor.is_set_to, *self._parameters))
        )


class _Swap:
    """Puts a cargo's tensors into the modules' dicts, in one loop that runs in C."""

    def __init__(self, cargo: Cargo) -> None:
        places = [
            (table, key, i)
            for i, weight in enumerate(cargo.weights)
            for (_, key), table in weight.places.items()
            if table.get(key) is weight.host
        ]
        self.tables, self.keys, indices = zip(*places, strict=True)
        self.hosts = [cargo.hosts[i] for i in indices]
        self.views = [[views[i] for i in indices] for views in cargo.views]
        self.shown: list[Entries | None] = [None] * len(cargo.views)
        """What the block holds while it is in each lane."""
        is_plain = all(type(table) in (dict, OrderedDict) for table in self.tables)
        self._put: Callable[[Any, str, Tensor], Any] = operator.setitem if is_plain else weights.put

    def to(self, tensors: Sequence[Tensor]) -> None:
        any(map(self._put, self.tables, self.keys, tensors))


class PlacedBlock:
    """A block under one schedule. ``conveyor`` is None if all of it stays on the device."""

    def __init__(
        self, module: nn.Module, found: Sequence[Weight], device: torch.device, conveyor: Conveyor | None
    ) -> None:
        self.module, self.weights, self.device, self._conveyor = module, found, device, conveyor
        self._room = sum(weight.nbytes for weight in found if not weight.must_stay)
        self.depth = 0
        self.cargo: Cargo | None = None
        self.lane: Lane | None = None
        self._is_outdated = False

    def is_current(self) -> bool:
        return (
            self._entries.are_same()
            and self._originals.are_same()
            and (self.cargo is None or (not self._is_outdated and self.cargo.is_current()))
        )

    def update(self, take: Callable[[int], bool]) -> bool:
        """Follows a change to the block's tensors. False means that they no longer fit the schedule.

        A block that stays on the device may grow, if it can ``take`` the bytes from the rest of the budget.
        """
        with weights.plain_mode():
            for weight in self.weights:
                if not weight.host_version.are_same():
                    weight.restore()
            known = {id(weight.shown): weight for weight in self.weights}
            self.weights = weights.weights_of(self.module, known)
            for weight in self.weights:
                weight.must_stay |= weights.is_on_gpu(weight.host, self.device)
            growth = sum(weight.nbytes for weight in self.weights if not weight.must_stay) - self._room
            if growth > 0:
                if self._conveyor is not None or not take(growth):
                    return False
                self._room += growth
            self.arrange()
        return True

    def arrange(self) -> None:
        """Copies what stays to the device, and lays out what travels."""
        self._is_outdated = False
        travelling = [w for w in self.weights if not w.must_stay] if self._conveyor else []
        for weight in self.weights:
            if weight.must_stay or not travelling:
                weight.place(self.device)
        if self._conveyor is None or not travelling:
            self.cargo = None
        else:
            if self.cargo is None or self.cargo.weights != travelling or not self.cargo.is_current():
                self.cargo = Cargo(travelling, self._conveyor.lanes)
            self._swap = _Swap(self.cargo)
        # A module outside the block, or the user, may hold the original of a copy and write to it.
        copied = (w for w in self.weights if w.has_copy and not w.is_packed())
        self._originals = Versions(weight.host for weight in copied)
        self._entries = Entries(self.module)

    def arrive(self, following: "PlacedBlock | None") -> None:
        """Puts the tensors of a slot into the modules' dicts, and starts the following block's copy."""
        assert self._conveyor is not None
        assert self.cargo is not None
        coming = following.cargo.transfers if following and following.cargo else None
        self.lane = self._conveyor.acquire(self.cargo.transfers, coming)
        self._swap.to(self._swap.views[self.lane.index])

    def depart(self) -> None:
        """Puts the host tensors back, and lets the slot be written once the block's work is done."""
        assert self._conveyor is not None
        assert self.cargo is not None
        assert self.lane is not None
        lane, swap, self.lane = self.lane, self._swap, None
        try:
            shown = swap.shown[lane.index]
            if shown is not None and shown.are_same() and self.cargo.view_versions[lane.index].are_same():
                swap.to(swap.hosts)
            else:
                swap.shown[lane.index] = Entries(self.module)
                with weights.plain_mode():
                    self._take_back(self.cargo, lane)
        finally:
            self._conveyor.release(lane)

    def _take_back(self, cargo: Cargo, lane: Lane) -> None:
        """Looks at every tensor, and copies to the host what the block wrote, replaced or kept of its slot.

        A block's first calls take this way too, since they may keep a view of a weight in a new attribute.
        """
        swap, written = self._swap, cargo.view_versions[lane.index].written()
        pairs = zip(cargo.views[lane.index], cargo.hosts, strict=True)
        back = {id(view): host for view, host in pairs if id(view) not in written}
        own = dict(zip(zip(map(id, swap.tables), swap.keys, strict=True), swap.hosts, strict=True))
        slot = range(lane.slot.data_ptr(), lane.slot.data_ptr() + lane.slot.numel())
        for table, key, x in weights.tensors_in(self.module):
            if (id(table), key) in own or x.data_ptr() in slot:
                if id(x) not in back:
                    back[id(x)] = weights.host_copy(x)
                weights.put(table, key, back[id(x)])
                self._is_outdated |= back[id(x)] is not own.get((id(table), key))
