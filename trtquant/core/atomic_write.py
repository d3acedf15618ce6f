"""Writes files atomically, so that a failure or a signal leaves the old file whole."""

import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trtquant.core.errors import InputError
from trtquant.core.paths import expanded

_TEMPORARY = ".trtquant"


def destination(path: object) -> Path:
    """Checks that a file could be written at this path, before any work is done, and resolves a link."""
    if not isinstance(path, str | os.PathLike) or not (name := os.fspath(path)) or "\0" in name:
        raise InputError(f"{path!r} is not the name of a file. Give one.")
    with _blaming(path):
        file = expanded(name)
        if name.endswith("/") or (file.exists() and not file.is_file()):
            raise InputError(f"{path} is a directory or a device. Give the name of a file.")
        parent = next(parent for parent in file.absolute().parents if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"{path} cannot be made in {parent}. Choose another place.")
        refuse_long_names(file, parent)
        return Path(os.path.realpath(file)) if file.is_symlink() else file


def refuse_long_names(path: Path, existing: Path) -> None:
    """The system would report a name that is too long only after its parent directories were made."""
    limit = os.pathconf(existing, "PC_NAME_MAX")
    if 0 < limit < max(map(len, os.fsencode(path).split(b"/"))):
        raise InputError(f"{path} has a name that is too long, at over {limit} bytes. Choose another.")


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Lets SIGTERM and SIGHUP end the process only after the ``finally`` blocks inside have run.

    It does nothing if the program has its own handler, or outside the main thread, where none can be set.
    """
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [s for s in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(s) == signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def replacing(path: Path, prefix: str = _TEMPORARY) -> Iterator[IO[bytes]]:
    """Writes a hidden file beside ``path``, and renames it only once it is complete and on the disk."""
    temporary = path.with_name(f"{prefix}.{os.getpid()}.{secrets.token_hex(4)}")
    with unwinding_on_signals():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """``replacing`` for a file that the user named, so that a failure is reported as bad input."""
    with _blaming(path), replacing(path) as file:
        yield file


def tidy(path: Path, pid: int) -> None:
    """Removes the temporary files that a killed process left beside this path."""
    for temporary in path.parent.glob(f"{_TEMPORARY}.{pid}.*"):
        temporary.unlink(missing_ok=True)


def text(path: object, content: str) -> None:
    with writing(destination(path)) as file:
        file.write(content.encode())


@contextmanager
def _blaming(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another place.") from error
