"""Writes files atomically, so that a failure or a signal leaves the old file whole."""

import os
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from trtquant.core.errors import InputError
from trtquant.core.paths import expanded

_TEMPORARY = ".trtquant"
_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
_NAME_LIMIT = 255
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0)
CLOSE_IT = "Close the program, or delete the Engine object, that has it open"


def destination(path: object) -> Path:
    """Checks that a file could be written at this path, before any work is done, and resolves a link."""
    if not isinstance(path, str | os.PathLike) or not (name := os.fspath(path)) or "\0" in name:
        raise InputError(f"{path!r} is not the name of a file. Give one.")
    with _blaming(path):
        file = expanded(name)
        if name.endswith(("/", os.sep)) or (file.exists() and not file.is_file()):
            raise InputError(f"{path} is a directory or a device. Give the name of a file.")
        parent = next(parent for parent in file.absolute().parents if parent.exists())
        if not parent.is_dir() or not is_writable(parent):
            raise InputError(f"{path} cannot be made in {parent}. Choose another place.")
        refuse_long_names(file, parent)
        file = Path(os.path.realpath(file)) if file.is_symlink() else file
        refuse_if_in_use(file)
        return file


def is_writable(directory: Path) -> bool:
    """Tries to make a file, since on Windows ``os.access`` says yes for every directory."""
    if not os.access(directory, os.W_OK | os.X_OK):
        return False
    probe = directory / _temporary_name(_TEMPORARY)
    try:
        probe.touch(exist_ok=False)
    except OSError as error:  # Any other failure, such as a full disk, gets its own message later.
        return not isinstance(error, PermissionError)
    finally:
        with suppress(OSError):
            probe.unlink()
    return True


def refuse_long_names(path: Path, existing: Path) -> None:
    """Looks each new name up in ``existing``, where the system says if it is too long or otherwise invalid.

    Writing would find that out only after the parent directories were made.
    """
    for name in path.absolute().relative_to(existing.absolute()).parts:
        if len(name) > _NAME_LIMIT:  # Windows may only say that it is not found.
            raise InputError(f"{path} has a name that is too long. Choose another.")
        try:
            with suppress(FileNotFoundError):
                (existing / name).lstat()
        except OSError as error:
            raise InputError(f"{path} cannot be made ({error.strerror}). Choose another name.") from error


def refuse_if_in_use(path: Path) -> None:
    """Windows cannot replace a file that is open or mapped. Renaming it to itself tests that harmlessly."""
    try:
        with suppress(FileNotFoundError):
            move(path, path)
    except PermissionError as error:
        raise InputError(
            f"{path} is in use, so it cannot be replaced ({error.strerror}). {CLOSE_IT}, or choose another "
            "place."
        ) from error


def move(source: Path, target: Path) -> None:
    """Renames, replacing the target. On Windows it may have to wait for a reader or a virus scanner."""
    for seconds in _RETRY_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def _temporary_name(prefix: str) -> str:
    return f"{prefix}.{os.getpid()}.{secrets.token_hex(4)}"


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Lets SIGTERM, SIGHUP and SIGBREAK end the process only after the ``finally`` blocks inside have run.

    It does nothing if the program has its own handler, or outside the main thread, where none can be set.
    """
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [s for s in _ENDING_SIGNALS if is_main and signal.getsignal(s) == signal.SIG_DFL]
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
    temporary = path.with_name(_temporary_name(prefix))
    with unwinding_on_signals():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            move(temporary, path)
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
