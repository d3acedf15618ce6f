"""Memory-maps files and gives pages back, so that large weights take memory only while they are used."""

import ctypes
import hashlib
import mmap
from typing import IO, Any

_MADV_PAGEOUT = 21
_WORTH_RELEASING = 1 << 16


Plan = memoryview | bytes


def mapped(file: IO[bytes]) -> memoryview:
    """A read-only view of the file, which outlives its descriptor and name. mmap refuses an empty file."""
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.seek(0, 2) else b"")


def checksum(file: Any) -> str:
    """SHA-256, computed by reading the file, since the pages of a mapping would stay in memory."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def release(tensor: Any) -> None:
    """Lets the kernel drop the pages of a mapped tensor that has been copied. Reading it brings them back."""
    if (
        tensor.device.type != "cpu"
        or tensor.nbytes < _WORTH_RELEASING
        or tensor.untyped_storage().resizable()
    ):
        return
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    length = tensor.data_ptr() + tensor.nbytes - start
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


def trim_heap() -> None:
    """Gives freed memory back to the system, which glibc does not do for small pieces."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
