"""Keeps the blocks' weights within a budget of GPU memory, and has each block's there when it runs."""

import functools
import itertools
import math
import numbers
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from trtquant.blocks import offload_weights as weights
from trtquant.blocks.neighbours import Neighbours
from trtquant.blocks.offload_block import PlacedBlock
from trtquant.blocks.offload_copies import Conveyor
from trtquant.blocks.offload_host import Host
from trtquant.blocks.offload_weights import CPU, Weight
from trtquant.blocks.schedule import SLOTS, Schedule, least_budget, schedule
from trtquant.core.errors import InputError, RunError
from trtquant.core.logs import progress
from trtquant.core.wording import size

Offload = Literal["auto", "host", False] | int
_AS_IT_IS = nullcontext()
_LEAST_RESERVE = 2 << 30


def reserve_for(total: int) -> int:
    """What "auto" leaves free on a GPU of this size, for activations, scratch and the rest of a pipeline."""
    return max(_LEAST_RESERVE, total // 4)


@dataclass(frozen=True)
class _Plan:
    sizes: Sequence[int]
    fixed: int
    schedule: Schedule
    available: int | None
    """Under "auto", the GPU's free memory, with that of the weights that were already there."""

    @property
    def streamed_bytes(self) -> int:
        return sum(self.sizes[i] for i in self.schedule.streamed)

    def note(self) -> str:
        count, travelling = len(self.schedule.streamed), self.streamed_bytes
        staying = size(self.fixed + sum(self.sizes) - travelling)
        if not count:
            return f"All {len(self.sizes)} blocks ({staying}) stay on the GPU."
        return (
            f"{len(self.sizes) - count} of {len(self.sizes)} blocks ({staying}) stay on the GPU. The other "
            f"{count} ({size(travelling)}) are copied there for each call, through {SLOTS} slots of "
            f"{size(self.schedule.slot_bytes)}."
        )


class _Order:
    """Predicts the next streamed block from what followed each block last time.

    A pass ends when a block is called that has already run in it. No prediction reaches into the next pass:
    between passes the user's code runs, and a write through ``.data`` leaves no trace to check a copy by.
    """

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._after = dict(itertools.pairwise(blocks))
        self._last: nn.Module | None = None
        self.ran: set[nn.Module] = set()

    def visit(self, block: nn.Module, placed: Mapping[nn.Module, PlacedBlock]) -> PlacedBlock | None:
        if self._last is not None and self._last is not block:
            self._after[self._last] = block
        self._last = block
        self.ran.add(block)
        for _ in self._after:  # The bound matters if old successors form a circle.
            if (following := self._after.get(block)) is None or following in self.ran:
                break
            if placed[following].cargo is not None:
                return placed[following]
            block = following
        return None


class Placement:
    """Decides at the first call where each block's weights live.

    A thread holds the placement from ``enter`` to ``leave``, so other threads wait to run a block, to reset
    or to move the model. The blocks refer to it only weakly, and its thread ends with it.

    While ``host`` moves the weights, the placement does nothing.
    """

    def __init__(
        self, blocks: Mapping[str, nn.Module], offload: str | bool | int, neighbours: Neighbours | None = None
    ) -> None:
        self._offload, self._blocks = self.check(offload), dict(blocks)
        self._modules = list(dict.fromkeys(blocks.values()))
        self.host = Host(self._blocks, is_declared=self._offload == "host")
        self._neighbours = neighbours or Neighbours()
        self._lock, self._order = self._neighbours.lock, _Order(self._modules)
        self._device: torch.device | None = None
        self._host_of: dict[str, str | None] = {}
        """For each block, what moved its weights when they were last placed."""
        self._is_hosted = False
        self._placed: dict[nn.Module, PlacedBlock] = {}
        self._conveyor: Conveyor | None = None
        self._plan: _Plan | None = None
        self._reserve, self._has_announced = 0, False
        self._budget, self.held_bytes = 0.0, 0
        """What the schedule takes of the budget, and what blocks have grown by since, with an adapter."""
        self._neighbours.members.add(self)
        apply = _apply_for(weakref.ref(self))
        for module in self._modules:
            vars(module)["_apply"] = MethodType(apply, module)

    @staticmethod
    def check(offload: object) -> Offload:
        """Refuses a bad value of ``offload=``. A number of bytes may be a float, such as 8e9."""
        if offload is False:
            return False
        if isinstance(offload, str) and offload in ("auto", "host"):
            return cast(Offload, offload)
        is_number = isinstance(offload, numbers.Real) and not isinstance(offload, bool)
        if is_number and 0 <= (nbytes := float(cast(float, offload))) < 2**63:
            return int(nbytes)
        raise InputError(
            f'offload is {offload!r:.40}. Give "auto", "host", False, or the bytes of GPU memory that the '
            "blocks' weights may take."
        )

    def enter(self, name: str, device: torch.device) -> None:
        """Puts the block's tensors on the device, for work on the current stream.

        Call ``leave`` if this returns, and not if it raises.
        """
        self._lock.acquire()
        try:
            if device != self._device or self._host_of[name] != self.host.name(name):
                self._start(device)
            if (block := self._placed.get(module := self._blocks[name])) is None:
                return
            if not block.depth:
                if not block.is_current() and not block.update(self._take):
                    del block  # It holds the slots, which are about to be freed.
                    self._start(device)
                    block = self._placed[module]
                if self._conveyor is not None:
                    self._bring(name, block, self._conveyor)
            block.depth += 1
        except BaseException:
            self._lock.release()
            raise

    def leave(self, name: str) -> None:
        """Says that the block's work has been enqueued. A streamed block gets its host tensors back."""
        try:
            if (block := self._placed.get(self._blocks[name])) is not None and block.depth:
                block.depth -= 1
                if block.lane is not None and not block.depth:
                    block.depart()
        finally:
            self._lock.release()

    def lent(self, name: str, *, is_loaded: bool) -> AbstractContextManager[None]:
        """Surrounds the block's engine, between ``enter`` and ``leave``. See ``Host.lending``."""
        return self.host.lending(name, self._device if is_loaded else None) if self._is_hosted else _AS_IT_IS

    def new_pass(self, device: torch.device = CPU) -> None:
        """Says that the user's code may have run, so that no copy that was made before is used.

        If the model's inputs are on a GPU and the weights have no place yet, they are placed now.
        """
        with self._lock:
            if self._device is None and device != CPU:
                self._start(device)
            self._order.ran.clear()
            if self._conveyor is not None:
                self._conveyor.forget()

    def reset(self) -> None:
        """Returns to the host tensors and frees the GPU. The next ``enter`` plans again."""
        with self._lock:
            device = self._device
            if device is not None and (self._placed or self._conveyor):
                api = torch.get_device_module(device)
                api.synchronize(device)  # Any stream may still be reading the weights.
                self._restore(is_given_up=self.host.name() is not None)
                if device != CPU:
                    api.empty_cache()  # TensorRT and other processes cannot use what PyTorch has cached.
            self._device, self.held_bytes = None, 0

    def shrink(self) -> bool:
        """Under "auto", frees the GPU of another model, or else gives this one a quarter less from now on.

        False means that they cannot do with less, or that the user chose the budget.
        """
        with self._lock:
            if (plan := self._plan) is None or plan.available is None:
                return False
            if self._neighbours.make_room(self):
                return True
            if plan.schedule.gpu_bytes <= least_budget(plan.sizes, plan.fixed):
                return False
            self._reserve = plan.available - plan.schedule.gpu_bytes * 3 // 4
            self.reset()
            self._plan = None
            return True

    def notes(self) -> list[str]:
        """Where the latest schedule put the weights."""
        if host := self.host.name():
            return [f"The blocks' weights are left to {host}."]
        return [] if self._plan is None else [self._plan.note()]

    @property
    def streamed_bytes(self) -> int:
        """What the latest schedule copies to the GPU when each block is called once."""
        return 0 if self._plan is None else self._plan.streamed_bytes

    def _take(self, nbytes: int) -> bool:
        self.held_bytes += nbytes
        return self.held_bytes <= self._budget and not self._neighbours.held_beside(self)

    def _bring(self, name: str, block: PlacedBlock, conveyor: Conveyor) -> None:
        if block.module in self._order.ran:
            self.new_pass()
        following = self._order.visit(block.module, self._placed)
        if block.cargo is not None:
            try:
                block.arrive(following)
            except RunError as error:
                raise RunError(f"{name}: {error}") from None
        elif following is not None and following.cargo is not None:
            conveyor.prefetch(following.cargo.transfers)

    def _start(self, device: torch.device) -> None:
        self.reset()
        self._plan = None
        hosts = {name: self.host.name(name) for name in self._blocks}
        host, has_budget = next(filter(None, hosts.values()), None), type(self._offload) is int
        if host and has_budget:
            raise InputError(
                f"{host} and offload= would both manage the blocks' weights. Leave out one of them."
            )
        self._host_of, self._is_hosted = hosts, host is not None
        is_idle = self._is_hosted or (device.type == "cpu" and not has_budget)
        while not is_idle and self._device is None:
            self._device = device
            try:
                indexed = torch.empty(0, device=device).device  # "cuda" does not equal a tensor's "cuda:0".
                with weights.plain_mode():
                    self._place(indexed)
            except BaseException as error:
                self.reset()
                if not (isinstance(error, torch.OutOfMemoryError) and self.shrink()):
                    raise
        self._device = device

    def _place(self, device: torch.device) -> None:
        known: dict[int, Weight] = {}
        found = [weights.weights_of(module, known) for module in self._modules]
        self._plan = plan = self._planned(found, device)
        streamed = set(plan.schedule.streamed)
        for weight in (weight for i in streamed for weight in found[i]):
            if not weight.must_stay and weights.is_on_gpu(weight.host, device):
                weight.evict()
        if streamed:
            self._conveyor = Conveyor(plan.schedule.slot_bytes, device)
            if plan.available is not None and not self._has_announced:
                self._has_announced = True
                progress.warning(f"The weights do not all fit on the GPU. {plan.note()}")
        for i, module in enumerate(self._modules):
            conveyor = self._conveyor if i in streamed else None
            self._placed[module] = PlacedBlock(module, found[i], device, conveyor)
            self._placed[module].arrange()

    def _planned(self, found: Sequence[Sequence[Weight]], device: torch.device) -> _Plan:
        holders = Counter(weight for own in found for weight in own)
        if len(gpus := {str(weight.host.device) for weight in holders} - {"cpu"}) > 1:
            raise InputError(
                f"the blocks' weights are on {' and '.join(sorted(gpus))}, but blocks run on one GPU. Load "
                "the model on the CPU, without a device_map."
            )
        is_chosen = type(self._offload) is int
        there = {weight for weight in holders if weights.is_on_gpu(weight.host, device)}
        for own in found:
            # If only part of a block is on the GPU, then a module outside it may hold that part too.
            may_leave = is_chosen and all(weight in there or weight.must_stay for weight in own)
            for weight in own:
                weight.must_stay |= holders[weight] > 1 or (weight in there and not may_leave)
        sizes = [sum(weight.nbytes for weight in own if not weight.must_stay) for own in found]
        fixed = sum(weight.nbytes for weight in holders if weight.must_stay)
        while True:
            available, budget = None, fixed + sum(sizes)
            if self._offload == "auto":
                api = torch.get_device_module(device)
                api.empty_cache()
                free, total = api.mem_get_info(device)
                available = free + sum(weight.nbytes for weight in there)
                budget = available - max(reserve_for(total), self._reserve)
            elif type(self._offload) is int:
                budget = self._offload - self._neighbours.held_beside(self)
            if budget >= fixed + sum(sizes) or not self._neighbours.make_room(self):
                break
        budget = budget if is_chosen else max(budget, least_budget(sizes, fixed))
        chosen = schedule(sizes, budget, fixed)
        self._budget, self.held_bytes = math.inf if self._offload is False else budget, chosen.gpu_bytes
        return _Plan(sizes, fixed, chosen, available)

    def _restore(self, *, is_given_up: bool) -> None:
        """A host that has come since has listed the tensors that the blocks show now, so those must stay."""
        for block in self._placed.values():
            if block.lane is not None:
                block.depart()
        if self._conveyor is not None:
            self._conveyor.forget()
            self._conveyor.close()
        with weights.plain_mode():
            for block in () if is_given_up else self._placed.values():
                for weight in block.weights:
                    weight.restore()
        self._placed, self._conveyor = {}, None
        self._order.ran.clear()

    def _apply(self, module: Any, fn: Callable[[Tensor], Tensor], recurse: bool) -> Any:
        """``Module.to`` and its like, except that no weight is moved to a GPU."""

        @functools.cache
        def result(dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, torch.device]:
            probe = fn(torch.empty(0, dtype=dtype, device=device))
            return probe.dtype, probe.device

        def converted(x: Tensor) -> Tensor:
            dtype, device = result(x.dtype, x.device)
            if weights.is_memory(x) and device != x.device and device.type not in ("cpu", "meta"):
                return x.to(dtype)
            return fn(x)

        def changes(block: PlacedBlock) -> bool:
            kinds = {(weight.shown.dtype, block.device) for weight in block.weights}
            return block.device == CPU or any(result(*kind) != kind for kind in kinds)

        with self._lock:
            if module in self._placed and changes(self._placed[module]):
                self.reset()
            is_hosted = any(self.host.name(name) for name, block in self._blocks.items() if block is module)
            return type(module)._apply(module, fn if is_hosted else converted, recurse)


def _apply_for(reference: "weakref.ref[Placement]") -> Callable[..., Any]:
    def _apply(module: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        placement = reference()
        if placement is None or module not in placement._modules:  # A copy of a block is an ordinary module.
            return type(module)._apply(module, fn, recurse)
        return placement._apply(module, fn, recurse)

    return _apply
