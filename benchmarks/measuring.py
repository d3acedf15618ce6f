"""What the benchmarks share: a new process for each figure, its peak memory, and a Markdown table."""

import contextlib
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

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
