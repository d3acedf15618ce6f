"""Mapped files and freed pages, so that gigabytes of weights take memory only while they are needed."""

import ctypes
import hashlib
import mmap
from typing import IO, Any, Self

_MADV_PAGEOUT = 21
_WORTH_RELEASING = 1 << 16


class MappedBytes(mmap.mmap):
    """A read-only file that compares, searches and pickles as ``bytes`` do."""

    @classmethod
    def of(cls, file: IO[bytes]) -> Self | bytes:
        """The mapping outlives the file's descriptor and name. An empty file cannot be mapped."""
        return cls(file.fileno(), 0, access=mmap.ACCESS_READ) if file.seek(0, 2) else b""

    def __eq__(self, other: Any) -> bool:
        return bool(memoryview(self) == other)

    def __hash__(self) -> int:
        return hash(self[:])

    def __contains__(self, part: Any) -> bool:
        return self.find(bytes([part]) if isinstance(part, int) else part, 0) >= 0

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (self[:],)


Plan = MappedBytes | bytes


def checksum(file: Any) -> str:
    """By reading, since the pages of a mapping would stay in this process's memory."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def release(tensor: Any) -> None:
    """Gives back the pages of a mapped tensor that has been copied. Reading it again brings them back."""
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
