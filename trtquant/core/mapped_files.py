"""Memory-maps files and gives pages back, so that large weights take memory only while they are used."""

import ctypes
import hashlib
import mmap
import os
import sys
import tempfile
import weakref
from typing import IO, Any

from trtquant.core.errors import InputError

_MADV_PAGEOUT, _MAP_NORESERVE = 21, 0x4000
_WORTH_RELEASING = 1 << 16
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
"""Both calls that give memory back are Linux's. Other systems are left to reclaim it themselves."""

Buffer = memoryview | bytes


class MappedFile:
    """A read-only mapping of a file, with its checksum. It outlives the file's descriptor and name.

    On Windows, the file can be neither replaced nor renamed until this object and its views are gone.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._name, self._file = file.name, os.fdopen(os.dup(file.fileno()), "rb")
        weakref.finalize(self, self._file.close)
        self._written, self.sha256 = self._last_write(), checksum(self._file)
        is_empty = not self._file.seek(0, 2)  # mmap refuses an empty file.
        self._view = memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    @classmethod
    def holding(cls, data: Buffer) -> "MappedFile":
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.flush()
            return cls(file)

    def view(self) -> memoryview:
        """The file's bytes. A mapping shows later writes to its file, so those raise an error here."""
        if (written := self._last_write()) != self._written:
            if checksum(self._file) != self.sha256:
                raise InputError(f"{self._name} was overwritten after it was loaded. Load it again.")
            self._written = written
        return self._view

    def _last_write(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def __deepcopy__(self, memo: object) -> "MappedFile":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFile.holding, (bytes(self.view()),)


def copy_on_write(file: IO[bytes]) -> mmap.mmap:
    """A mapping that may be written to, with no effect on the file.

    Linux would count all of it as memory that is in use, and so refuse a file larger than RAM and swap.
    """
    try:
        if sys.platform == "linux":
            return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise InputError(
            f"it cannot be memory-mapped ({error.strerror}). Keep it on a local disk, and check the limits "
            "on virtual memory and on open files. On Windows, the page file must have room for it."
        ) from error


def checksum(file: Any) -> str:
    """SHA-256, computed by reading the file, since the pages of a mapping would stay in memory."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def is_mapped(tensor: Any) -> bool:
    """Whether the tensor's memory is not PyTorch's own, which nearly always means a file's."""
    return tensor.device.type == "cpu" and not tensor.untyped_storage().resizable()


def release(tensor: Any) -> None:
    """Lets the kernel drop the pages of a mapped tensor that has been copied. Reading it brings them back."""
    if _LIBC is None or tensor.nbytes < _WORTH_RELEASING or not is_mapped(tensor):
        return
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    length = tensor.data_ptr() + tensor.nbytes - start
    _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


def trim_heap() -> None:
    """Gives freed memory back to the system, which glibc does not do for small pieces."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)
