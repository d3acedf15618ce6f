"""The memory and disk that a build needs, and whether they are there. docs/performance.md has the method."""

import dataclasses
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trtquant.errors import BuildError
from trtquant.report import Report, size

MORE_DISK = "Free some space, or set TMPDIR or -o to a larger disk."

# The builder first compiles each layer, then frees that memory and copies the weights.
_BASE, _EACH_LAYER, _COPY = 300e6, 5e6, 1.15
_CODE = 50e6
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


@dataclass(frozen=True)
class Needs:
    weights: int
    """The bytes that go to TensorRT, which are in memory already or mapped from a file."""
    copies: int
    """Those among them that have yet to be made."""
    layers: int

    @property
    def memory(self) -> int:
        """At the peak, above what the process takes with no model."""
        return self.weights - self.copies + self.further_memory

    @property
    def disk(self) -> int:
        """The plan's temporary file, and the saved one."""
        return 2 * self._plan

    def stated_in(self, report: Report) -> Report:
        return dataclasses.replace(report, build_memory_bytes=self.memory, build_disk_bytes=self.disk)

    def require(self, directory: Path, *, saves: bool = False) -> None:
        if (needed := self.further_memory) > (free := free_memory()):
            raise BuildError(
                f"this build needs about {size(self.memory)} of memory, {size(needed)} of it beside the "
                f"model, and {size(free)} is free. Close other programs, or build on a larger machine."
            )
        if (needed := self.disk if saves else self._plan) > (free := shutil.disk_usage(directory).free):
            raise BuildError(
                f"this build needs about {size(needed)} of disk, and {directory} has {size(free)} free. "
                + MORE_DISK
            )

    @property
    def further_memory(self) -> int:
        return round(self.copies + _BASE + max(_EACH_LAYER * self.layers, _COPY * self.weights))

    @property
    def _plan(self) -> int:
        return round(1.01 * self.weights + min(_CODE, self.weights))


def temporary_directory() -> Path:
    return Path(tempfile.gettempdir())


def free_memory() -> int:
    """Swap included, and within a container's limit. Cached files count as free."""
    free = psutil.virtual_memory().available
    for root, limit, usage, caches in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # No such hierarchy, or no limit.
            allowed, used = (int(Path(root, name).read_text()) for name in (limit, usage))
            counts = dict(line.split() for line in Path(root, "memory.stat").read_text().splitlines())
            free = min(free, allowed - used + sum(int(counts[name]) for name in caches))
    return free + psutil.swap_memory().free
