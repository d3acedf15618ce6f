"""A stand-in for CUDA's streams and events that puts work off, so that a missing wait gives wrong numbers.

Work runs in an order that CUDA allows. With ``late``, nothing runs until something waits for it. With
``copies first``, the default stream is as late as that, and every other stream runs as early as it may. With
``random``, a stream that is drawn by chance makes some progress whenever work is enqueued.
"""

import random
import sys
import threading
from collections import deque
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from trtquant.runtime import buffers

ORDERS = ("late", "copies first", "random")


class Stream:
    def __init__(self, gpu):
        self.gpu, self.work, self.enqueued = gpu, deque(), 0

    def put(self, work):
        gpu = self.gpu
        with gpu.lock:
            self.work.append(work)
            self.enqueued += 1
            if gpu.order == "copies first" and self not in gpu.callers:
                self.run_to(self.enqueued)
            elif gpu.order == "random":
                stream = gpu.random.choice(gpu.streams)
                stream.run_to(stream.enqueued - gpu.random.randint(0, 6))

    def run_to(self, position):
        with self.gpu.lock, torch.inference_mode(False), torch.no_grad():
            while self.enqueued - len(self.work) < position:
                self.work.popleft()()

    def wait_event(self, event):
        stream, position = event.mark  # As in CUDA, a later ``record`` does not change this wait.
        if self.gpu.heeds("wait_event") and stream is not None:
            self.put(lambda: stream.run_to(position))


class Event:
    def __init__(self, gpu):
        self.gpu, self.mark = gpu, (None, 0)

    def record(self, stream):
        if self.gpu.heeds("record"):
            self.mark = (stream, stream.enqueued)

    def synchronize(self):
        stream, position = self.mark
        if self.gpu.heeds("synchronize") and stream is not None:
            stream.run_to(position)


class Gpu:
    """``waits`` collects each place that orders work. The one that is ``ignored`` has no effect."""

    def __init__(self, monkeypatch, device, order, ignored=None):
        self.order, self.ignored, self.waits = order, ignored, set()
        self.lock, self.random, self.local = threading.RLock(), random.Random(0), threading.local()
        self.streams, self.callers, self.faults, self.pinned, self.copies = [], [], [], {}, []
        self.default = self.caller_stream()
        runtime = SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)
        names = {
            "Stream": lambda device: self._new_stream(),
            "Event": lambda: Event(self),
            "current_stream": self.current_stream,
            "stream": self.stream,
            "synchronize": self._synchronize,
            "device": nullcontext,
            "set_device": lambda device: None,
            "cudart": lambda: runtime,
        }
        for name, value in names.items():
            monkeypatch.setattr(torch.get_device_module(device), name, value, raising=False)
        copy, allocate = torch._C.TensorBase.copy_, buffers.empty_bytes

        def copy_(to, source, non_blocking=False):
            stream = self.current_stream()
            if non_blocking:
                if not any(source.data_ptr() in pages for pages in self.pinned.values()):
                    self.faults.append("an asynchronous copy from memory that is not pinned")
                self.copies.append(source.nbytes)
                stream.put(lambda: copy(to, source))
                return to
            stream.run_to(stream.enqueued)
            return copy(to, source)

        def used_memory(nbytes, where):
            """The allocator may return memory that work on the current stream has yet to write."""
            memory = allocate(nbytes, where)
            if where == device:
                alias = memory.data
                self.current_stream().put(lambda: alias.fill_(0xFF))
            return memory

        monkeypatch.setattr(torch.Tensor, "copy_", copy_, raising=False)
        monkeypatch.setattr(buffers, "empty_bytes", used_memory)

    def heeds(self, call):
        place = f"{sys._getframe(2).f_code.co_qualname}: {call}"
        self.waits.add(place)
        return place != self.ignored

    def caller_stream(self):
        self.callers.append(self._new_stream())
        return self.callers[-1]

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    @contextmanager
    def stream(self, stream):
        before, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = before

    def finish(self):
        for stream in self.streams:
            stream.run_to(stream.enqueued)

    def _new_stream(self):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def _synchronize(self, device=None):
        if self.heeds("synchronize the device"):
            self.finish()

    def _pin(self, address, nbytes, flags):
        self.pinned[address] = range(address, address + nbytes)
        return 0

    def _unpin(self, address):
        if any(stream.work for stream in self.streams):
            self.faults.append("memory was freed with work under way")
        del self.pinned[address]
        return 0
