"""What the caches of plans and of kernels share: their default directory, and the limit on their size."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from trtquant.core.paths import expanded

DIRECTORY_VARIABLE = "TRTQUANT_CACHE"


def named_directory() -> Path | None:
    """The directory that the environment names."""
    name = os.environ.get(DIRECTORY_VARIABLE)
    return expanded(name).absolute() if name else None


def default_directory() -> Path:
    return named_directory() or platformdirs.user_cache_path("trtquant", appauthor=False)


def bytes_in(path: Path) -> int:
    """The size of a file, or of the files in a directory. A link counts only as itself."""
    parts = path.iterdir() if path.is_dir() and not path.is_symlink() else [path]
    return sum(part.lstat().st_size for part in parts)


def drop_oldest(paths: Iterable[Path], limit: int, *, keep: Path, remove: Callable[[Path], object]) -> None:
    """Removes the paths with the oldest modification times, until the rest fit in ``limit`` bytes.

    Another process may be doing the same, or may hold a file open, so a path that fails is passed over.
    """
    found = []
    for path in paths:
        with suppress(OSError):
            found.append((path.lstat().st_mtime_ns, bytes_in(path), path))
    total = sum(nbytes for _, nbytes, _ in found)
    for _, nbytes, path in sorted(found):
        if total > limit and path != keep:
            with suppress(OSError):
                with suppress(FileNotFoundError):
                    remove(path)
                total -= nbytes
