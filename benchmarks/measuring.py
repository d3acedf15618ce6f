"""What the benchmarks share: a new process for each figure, its peak memory, and a Markdown table."""

import contextlib
import multiprocessing
import os
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from trtquant.core.mapped_files import trim_heap


def in_new_process(function, *args):
    """So that no figure gains from the caches or the memory of an earlier one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, function, *args).result()


def _quietly(function, *args):
    with contextlib.redirect_stdout(sys.stderr):
        return function(*args)


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def settle(file, *, is_cold):
    """Puts the whole file in the page cache. If it is to be cold, or does not fit, none of it stays there."""
    with file.open("rb", buffering=0) as stream:
        os.fsync(stream.fileno())
        if is_cold or file.stat().st_size > 0.8 * psutil.virtual_memory().available:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        else:
            buffer = bytearray(1 << 22)
            while stream.readinto(buffer):
                pass


class Stages:
    """Wall seconds, CPU seconds and bytes read from disk, by stage.

    A stage does not count the stages inside it. It counts the child processes that end during it.
    """

    def __init__(self):
        self.wall, self.cpu, self.read = Counter(), Counter(), Counter()
        self._open, self._last = [], None

    @contextlib.contextmanager
    def of(self, name):
        self._book()
        self._open.append(name)
        try:
            yield
        finally:
            self._book()
            self._open.pop()

    def _book(self):
        now = time.perf_counter(), sum(os.times()[:4]), psutil.Process().io_counters().read_bytes
        if self._open:
            for counter, end, start in zip((self.wall, self.cpu, self.read), now, self._last, strict=True):
                counter[self._open[-1]] += end - start
        self._last = now


def with_private_peak(function, *args):
    """Also gives the most memory, other than mapped files, that all child processes held at one time."""
    peak, is_done = 0, threading.Event()

    def sample():
        nonlocal peak
        while not is_done.is_set():
            children = psutil.Process().children(recursive=True)  # This costs much more than a sample.
            with contextlib.suppress(psutil.NoSuchProcess):
                for _ in range(10):
                    time.sleep(0.05)  # Until it has called exec, a new child shows its parent's memory.
                    sizes = [child.memory_info() for child in children]
                    peak = max(peak, sum(size.rss - size.shared for size in sizes))

    threading.Thread(target=sample, daemon=True).start()
    try:
        return function(*args), peak
    finally:
        is_done.set()


class Memory:
    """The resident set's high-water mark from now on, above its size now. Mapped files count."""

    def __init__(self):
        trim_heap()
        Path("/proc/self/clear_refs").write_text("5")
        self.idle = self._status("VmRSS")

    @property
    def peak(self):
        return self._status("VmHWM") - self.idle

    @staticmethod
    def _status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
