"""Saves and loads an engine's directory. During a save it always holds a whole engine, the old or the new.

A new directory is written under a temporary name and then renamed. An existing directory cannot be replaced
like that, because it may be a mount point or hold the user's other files. There, the other files are first
written under temporary names that contain their checksums. Replacing ``engine.json`` then commits them,
and ``load`` finds each file under either its temporary or its final name.
"""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import get_ident

from trtquant.core import atomic_write
from trtquant.core.errors import BuildError, InputError, about, blaming_paths
from trtquant.core.mapped_files import Buffer, MappedFile
from trtquant.manifest.engine_json import COPY_AGAIN, Manifest
from trtquant.manifest.ownership import CHECKSUM_KEYS, MANIFEST, MANIFEST_LIMIT, OPTIONAL, Record

_PARTIAL = ".trtquant-partial"


def nearest_existing(directory: Path) -> Path:
    return next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))


def check_destination(directory: Path, names: Collection[str]) -> None:
    """Checks that an engine with these files can be saved here, so that a build can fail before it starts."""
    with blaming_paths():
        existing = nearest_existing(directory)
        if not existing.is_dir():
            raise InputError(f"{existing} is not a directory. Choose another place for the engine.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"{existing} is not writable. Choose another place for the engine.")
        atomic_write.refuse_long_names(directory, existing)
        if directory.exists():
            with _locked(directory, fcntl.LOCK_SH):
                _refuse_others_files(directory, names)


def _refuse_others_files(directory: Path, names: Collection[str]) -> None:
    record = Record.of(directory)
    for name in (MANIFEST, *names):
        path, sha256 = directory / name, record and record.checksums.get(name)
        # If a save was killed after its commit, this file may still be the previous engine's.
        is_replaced = sha256 and _partial(directory, sha256).exists()
        if os.path.lexists(path) and not (record and (is_replaced or record.covers(path))):
            cause = (
                f"is not the file that {MANIFEST} describes" if sha256 else "is not part of a saved engine"
            )
            raise InputError(
                f"{path} {'is a directory' if path.is_dir() else cause}, so trtquant will not replace it. "
                "Move or delete it, or choose another place for the engine."
            )


def save(directory: Path, manifest: Manifest, files: Mapping[str, Buffer]) -> None:
    check_destination(directory, files)
    try:
        with atomic_write.unwinding_on_signals():
            (_replace if directory.exists() else _create)(directory, manifest.stored_in(directory), files)
    except OSError as error:
        raise BuildError(
            f"{directory}: could not write the engine ({error.strerror}). The directory is unchanged."
        ) from error


def read_manifest(directory: Path) -> Manifest:
    """Reads engine.json alone, which is quick because the plan is neither opened nor checksummed."""
    path = _manifest_file(directory)
    with blaming_paths(COPY_AGAIN), about(path):
        if path.stat().st_size > MANIFEST_LIMIT:
            raise InputError(f"it is over the limit of {MANIFEST_LIMIT >> 20} MiB. Build the engine again.")
        return Manifest.from_json(path.read_bytes()).found_in(directory)


def load(directory: Path) -> tuple[Manifest, dict[str, MappedFile]]:
    """Returns the manifest and the engine's other files by name, after verifying their checksums."""
    with blaming_paths(COPY_AGAIN), _locked(_manifest_file(directory).parent, fcntl.LOCK_SH):
        manifest = read_manifest(directory)
        files = {name: _mapped(directory, name, sha) for name, sha in _checksums(manifest).items()}
    return manifest, files


def _manifest_file(directory: Path) -> Path:
    with blaming_paths():
        if not (directory / MANIFEST).is_file():
            raise InputError(f"{directory} holds no {MANIFEST}. Give the directory of a saved engine.")
    return directory / MANIFEST


def _mapped(directory: Path, name: str, sha256: str) -> MappedFile:
    committed = _partial(directory, sha256)
    with (committed if committed.exists() else directory / name).open("rb") as file:
        if (mapped := MappedFile(file)).sha256 != sha256:
            raise InputError(
                f"{directory / name} does not match the checksum in {MANIFEST}: it is damaged, or from "
                f"another build. {COPY_AGAIN}"
            )
        return mapped


def tidy(directory: Path, pid: int) -> None:
    """Cleans up after a process that died while saving."""
    for staging in directory.absolute().parent.glob(f"{_PARTIAL}-{pid}-*"):
        shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError), _locked(directory, fcntl.LOCK_EX):
        _settle(directory)


def _create(directory: Path, manifest: Manifest, files: Mapping[str, Buffer]) -> None:
    staging = directory.absolute().parent / f"{_PARTIAL}-{os.getpid()}-{get_ident()}"
    _sweep(staging.parent)
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with _locked(staging, fcntl.LOCK_EX):
            _commit(staging, manifest, files)
            staging.rename(directory)
    except OSError:
        if not directory.is_dir():
            raise
        _replace(directory, manifest, files)  # Another build has created the directory.
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _sweep(parent: Path) -> None:
    """Removes the temporary directories of killed saves. A running save locks its own before it writes."""
    for staging in parent.glob(f"{_PARTIAL}-*-*"):
        with suppress(OSError), _opened(staging) as descriptor:
            if any(staging.iterdir()):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(staging)


def _replace(directory: Path, manifest: Manifest, files: Mapping[str, Buffer]) -> None:
    with _locked(directory, fcntl.LOCK_EX):
        _commit(directory, manifest, files)


def _commit(directory: Path, manifest: Manifest, files: Mapping[str, Buffer]) -> None:
    checksums = _checksums(manifest)
    _settle(directory)
    _refuse_others_files(directory, checksums)
    try:
        # Move the old optional files aside while the old engine.json still proves that trtquant wrote them.
        # _settle restores them if the save fails, and otherwise removes them.
        old = Record.of(directory)
        for name in OPTIONAL:
            if old and old.covers(directory / name):
                (directory / name).replace(_partial(directory, old.checksums[name]))
        contents = {_partial(directory, sha256): files[name] for name, sha256 in checksums.items()}
        for path, data in (*contents.items(), (directory / MANIFEST, manifest.to_json().encode())):
            with atomic_write.replacing(path, _PARTIAL) as file:
                file.write(data)
    finally:
        _settle(directory)


def _settle(directory: Path) -> None:
    """Gives committed files their final names, and removes whatever was not committed."""
    record = Record.of(directory)
    for name, sha256 in record.checksums.items() if record else ():
        with suppress(FileNotFoundError):
            _partial(directory, sha256).replace(directory / name)
    for leftover in directory.glob(f"{_PARTIAL}.*"):
        leftover.unlink()


def _checksums(manifest: Manifest) -> dict[str, str]:
    return {name: sha256 for name, key in CHECKSUM_KEYS.items() if (sha256 := getattr(manifest, key))}


def _partial(directory: Path, sha256: str) -> Path:
    return directory / f"{_PARTIAL}.{sha256}"


@contextmanager
def _locked(directory: Path, mode: int) -> Iterator[None]:
    with _opened(directory) as descriptor:
        # NFS cannot lock a directory. There, the checksums still detect a mix of two saves.
        with suppress(OSError):
            fcntl.flock(descriptor, mode)
        yield


@contextmanager
def _opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
