"""The file of TensorRT-RTX's runtime cache, which holds the kernels that it has compiled for a plan."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from trtquant.core import atomic_write, caches
from trtquant.core.errors import TrtQuantError
from trtquant.core.logs import progress

SIZE_LIMIT = 1 << 30
"""For all the files in the default directory together."""


class Compiler(Protocol):
    def use_kernel_cache(self, saved: bytes) -> bool: ...

    def compiled_kernels(self) -> bytes: ...


def default_directory() -> Path:
    return caches.default_directory() / "kernels"


def clear() -> int:
    """Empties the default directory, and returns how many bytes that freed."""
    freed = 0
    for path in _default_files():
        with suppress(FileNotFoundError):
            nbytes = path.lstat().st_size
            path.unlink()
            freed += nbytes
    return freed


def _default_files() -> list[Path]:
    return list(default_directory().glob("*.kernels"))


class KernelCache:
    """A cache only saves time, so a failure to read or write it is a warning."""

    def __init__(self, context: Compiler, file: str | None, name: str) -> None:
        """Without a ``file``, the cache is kept in the default directory, in a file for this ``name``."""
        default = f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.kernels"
        self._context, self._is_default = context, file is None
        self._path, saved = default_directory() / default if file is None else Path(file), b""
        try:
            saved = self._path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            progress.warning(
                f"{self._path} cannot be read ({error.strerror}), so the kernels are compiled again."
            )
        if not context.use_kernel_cache(saved):
            progress.warning(f"{self._path} is damaged, or for another GPU or driver. It will be replaced.")
        self._saved = hashlib.sha256(saved).digest()

    def save(self) -> None:
        try:
            data = self._context.compiled_kernels()
            if self._is_default:  # The kernels are code, so no other user may write here.
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (digest := hashlib.sha256(data).digest()) != self._saved:
                with atomic_write.replacing(self._path) as file:
                    file.write(data)
                self._saved = digest
            if self._is_default:
                self._path.touch()
                caches.drop_oldest(_default_files(), SIZE_LIMIT, keep=self._path, remove=Path.unlink)
        except (OSError, TrtQuantError) as error:
            progress.warning(f"The compiled kernels were not saved to {self._path} ({error}).")
