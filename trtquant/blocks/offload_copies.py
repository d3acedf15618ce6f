"""Carries streamed blocks to the GPU: from the mapped tensors to a pinned buffer, and from there to a slot.

A *lane* is a pinned buffer and a slot. A thread fills the buffer and enqueues the copy, on a stream of its
own. Each hand-over has one wait:

- The thread fills a buffer only after the last copy out of it (``Lane.copied``).
- The copy stream writes a slot only after the last block that ran in it (``Lane.released``).
- The caller waits for the thread to enqueue its block's copy (``_Job.done``).
- The caller's stream waits for that copy (``Lane.copied``).
- The thread waits for the device before it lets go of the memory.
"""

import mmap
import queue
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trtquant.blocks.schedule import SLOTS
from trtquant.core.errors import RunError
from trtquant.core.wording import size
from trtquant.runtime import buffers


@dataclass(frozen=True, eq=False)
class Transfer:
    """The copies that bring one block into one lane. It has no module for the thread to keep alive."""

    sources: Sequence[Tensor]
    staged: Sequence[Tensor]
    pinned: Tensor
    slot: Tensor


class Lane:
    def __init__(self, index: int, pinned: Tensor, device: torch.device) -> None:
        api = torch.get_device_module(device)
        self.index, self.pinned, self.slot = index, pinned, buffers.empty_bytes(pinned.numel(), device)
        # Without ``blocking``, the thread would spin on a core while it waits.
        self.copied = api.Event(blocking=True) if device.type == "cuda" else api.Event()
        self.released = api.Event()
        # The allocator may hand out memory that earlier work on this stream still uses.
        self.released.record(api.current_stream(device))
        self.user: Any = None
        """The stream of the block that is running in the slot."""


class _Job:
    def __init__(self, lane: Lane, transfer: Transfer) -> None:
        self.lane, self.transfer, self.is_wanted = lane, transfer, True
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def run(self, api: Any, stream: Any) -> None:
        lane, transfer = self.lane, self.transfer
        try:
            if self.is_wanted:
                lane.copied.synchronize()
                torch._foreach_copy_(list(transfer.staged), list(transfer.sources))
                stream.wait_event(lane.released)
                with api.stream(stream):
                    transfer.slot.copy_(transfer.pinned, non_blocking=True)
                lane.copied.record(stream)
        except Exception as error:  # The call that needs this block raises it.
            self.error = error
        finally:
            self.done.release()


class Conveyor:
    """The lanes and their thread. A block is named by its transfers, one for each lane."""

    def __init__(self, slot_bytes: int, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        nbytes = SLOTS * slot_bytes
        pages = torch.empty(nbytes + 2 * mmap.PAGESIZE, dtype=torch.uint8, device="cpu")
        pinned = pages[-pages.data_ptr() % mmap.PAGESIZE :][:nbytes]
        self.lanes = [Lane(i, part, device) for i, part in enumerate(pinned.chunk(SLOTS))]
        self._stream = self._api.Stream(device)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._turn = 0
        self._coming: _Job | None = None
        # The thread unwinds this as it ends. The allocator knows nothing of the streams that use the slots.
        memory = ExitStack()
        memory.callback(len, self.lanes)  # This keeps the slots until then.
        if hasattr(self._api, "cudart"):
            memory.enter_context(_pinned(pinned, device))
        memory.callback(self._api.synchronize, device)
        shared = (self._jobs, self._stream, device, memory)
        # A thread that is no daemon would be waited for before the finalizer could stop it.
        self._thread = threading.Thread(target=_work, args=shared, name="trtquant offload", daemon=True)
        self._thread.start()
        self.close = weakref.finalize(self, _stop, self._jobs, self._thread)

    def prefetch(self, transfers: Sequence[Transfer]) -> None:
        """Starts this block's copy in place of any other that is under way, if a lane is free."""
        if (job := self._coming) is not None and job.transfer is transfers[job.lane.index]:
            return
        self.forget()
        for lane in (self.lanes[self._turn], self.lanes[1 - self._turn]):
            if lane.user is None:
                self._coming = job = _Job(lane, transfers[lane.index])
                if self._thread.is_alive():
                    self._jobs.put(job)
                else:  # This is an exit handler or a forked process.
                    job.run(self._api, self._stream)
                return

    def forget(self) -> None:
        """Gives up the copy that is under way. Jobs run in order, so a later one overwrites it."""
        if self._coming is not None:
            self._coming.is_wanted, self._coming = False, None

    def acquire(self, transfers: Sequence[Transfer], following: Sequence[Transfer] | None) -> Lane:
        """The lane whose slot holds this block for work on the current stream, until ``release``."""
        self.prefetch(transfers)
        if (job := self._coming) is None:
            raise RunError(
                "it was called while two other streamed blocks were running, and there are only two slots. "
                "Make the innermost modules the blocks, or pass offload=False."
            )
        lane, self._coming = job.lane, None
        try:
            lane.user, self._turn = self._api.current_stream(self._device), 1 - lane.index
            if following is not None:
                self.prefetch(following)
            job.done.acquire()
            if job.error is not None:
                raise job.error
            lane.user.wait_event(lane.copied)
        except BaseException:
            lane.user = None
            raise
        return lane

    def release(self, lane: Lane) -> None:
        lane.released.record(lane.user)
        lane.user = None


def _work(
    jobs: "queue.SimpleQueue[_Job | None]", stream: Any, device: torch.device, memory: ExitStack
) -> None:
    api = torch.get_device_module(device)
    with memory:
        api.set_device(device)  # A new thread starts on GPU 0, and would take memory there.
        while (job := jobs.get()) is not None:
            job.run(api, stream)


def _stop(jobs: "queue.SimpleQueue[_Job | None]", thread: threading.Thread) -> None:
    jobs.put(None)
    if thread is not threading.current_thread():  # The garbage collector runs on any thread.
        thread.join()


@contextmanager
def _pinned(memory: Tensor, device: torch.device) -> Iterator[None]:
    """PyTorch's own pinned allocator would round up to a power of two, and keep the memory for good."""
    api = torch.get_device_module(device)
    runtime = api.cudart()
    with api.device(device):
        status = int(runtime.cudaHostRegister(memory.data_ptr(), memory.numel(), 0))
    if status:
        raise RunError(
            f"{size(memory.numel())} of host memory could not be pinned for streaming the blocks (CUDA "
            f"error {status}). Free some host memory, or pass offload=False."
        )
    try:
        yield
    finally:
        runtime.cudaHostUnregister(memory.data_ptr())
