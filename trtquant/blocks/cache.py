"""The cache of block plans on disk. Importing it does not import torch.

An entry is a saved engine's directory with one more file, which records its key and the checksum of its
``engine.json``. That in turn holds the plan's checksum. An entry appears and disappears by a rename, so a
reader takes no lock. The directory's modification time says when it was last used.

Only the names that this module and ``storage`` make are ever counted or deleted.
"""

import dataclasses
import hashlib
import json
import os
import re
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout
from pydantic import TypeAdapter, ValidationError

from trtquant.backend import installed
from trtquant.core import atomic_write, caches
from trtquant.core.errors import InputError, TrtQuantError, blaming_paths
from trtquant.core.mapped_files import checksum
from trtquant.core.paths import expanded
from trtquant.core.sizes import byte_count
from trtquant.core.version import __version__
from trtquant.core.wording import printable
from trtquant.manifest import storage
from trtquant.manifest.engine_json import COPY_AGAIN, TensorRT
from trtquant.manifest.ownership import MANIFEST, PLAN
from trtquant.runtime.engine import Engine

LIMIT_VARIABLE, DEFAULT_LIMIT = "TRTQUANT_CACHE_LIMIT", 4 * 10**9
_RECORD, _RECORD_LIMIT, _LABEL_LIMIT = "entry.json", 1 << 16, 100
_ENTRY = re.compile(r"[0-9a-f]{24}-[0-9a-f]{16}\.trtquant")
_TICK_SECONDS = 0.2
_ELSEWHERE = f"Fix that, or name another directory with cache= or {caches.DIRECTORY_VARIABLE}."


@dataclass(frozen=True)
class Entry:
    name: str
    """The name of its directory in the cache."""
    engine: Engine


@dataclass(frozen=True)
class Listed:
    """A row of ``trtquant cache``. If the entry's record cannot be read, the fields from it are None."""

    name: str
    label: str | None
    target: str | None
    tensorrt: TensorRT | None
    bytes: int
    last_used: float


@dataclass(frozen=True)
class _Record:
    key: str
    variant: str
    label: str
    target: str
    tensorrt: TensorRT
    manifest_sha256: str


_RECORDS = TypeAdapter(_Record)


class PlanCache:
    """A cache only saves time, so a failure to read or write it is a warning."""

    def __init__(self, directory: str | os.PathLike[str] | None = None) -> None:
        """The default is the directory that TRTQUANT_CACHE names, or else the user's cache directory."""
        named = caches.named_directory() if directory is None else directory
        self.directory = caches.default_directory() if named is None else _checked(named)
        self.limit = _limit()
        self._must_be_private = named is None
        # These keep what could not be written, so that this object does no work twice.
        self._unsaved: dict[str, Entry] = {}
        self._verified: set[Path] = set()
        self._warned: set[str] = set()

    def find(self, key: str) -> list[Entry]:
        """The intact entries under this key. Any other is passed over with a warning."""
        found: dict[str, Entry] = {}
        paths = []
        try:
            self._check_private()
            paths = self._paths(_prefix(key))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self._warn(f"The plan cache {self.directory} cannot be read ({_cause(error)}). {_ELSEWHERE}")
        for path in paths:
            try:
                found |= {path.name: entry} if (entry := _load(path, key)) else {}
            except (OSError, TrtQuantError) as error:
                self._warn(f"The cached plan {path} is ignored, and is built again ({_cause(error)}).")
        found |= {name: entry for name, entry in self._unsaved.items() if name.startswith(_prefix(key))}
        return list(found.values())

    @contextmanager
    def building(self, key: str, on_wait: Callable[[], object] | None = None) -> Iterator[None]:
        """Keeps other processes and threads from building this key. While one is, it calls ``on_wait``.

        Where no lock file can be made, nothing can be stored either, and so there is nothing to wait for.
        """
        with ExitStack() as stack:
            while True:
                try:
                    self._make_directory()
                    stack.enter_context(storage.locked(self._lock(_prefix(key)), waits=False))
                except Timeout:
                    if on_wait is not None:
                        on_wait()
                    time.sleep(_TICK_SECONDS)
                    continue
                except OSError:
                    pass
                break
            yield

    def store(self, key: str, variant: str, engine: Engine, label: str) -> Entry:
        """Saves the plan, in place of any entry with this key and variant and of any damaged one."""
        entry = Entry(_name(key, variant), engine)
        path = self.directory / entry.name
        try:
            self._make_directory()
            self._sweep()
            with atomic_write.unwinding_on_signals(), storage.staging_in(self.directory) as staging:
                _write(staging, key, variant, engine, label)
                with storage.locked(self._lock("store-")):
                    self._put(staging, path, key)
                    self.touch(entry)
                    caches.drop_oldest(self._paths(), self.limit, keep=path, remove=storage.remove)
        except (OSError, TrtQuantError) as error:
            self._unsaved[entry.name] = entry
            self._warn(
                f"The plan for {printable(label)} was not saved in {self.directory} ({_cause(error)}), so "
                f"the next process will build it again. {_ELSEWHERE}"
            )
        return entry

    def holds(self, entry: Entry) -> bool:
        """Whether the entry is on disk. If it could not be saved, what has its name there is another."""
        return entry.name not in self._unsaved and (self.directory / entry.name).is_dir()

    def touch(self, entry: Entry) -> None:
        """Marks the entry as used now."""
        with suppress(OSError):
            os.utime(self.directory / entry.name)

    def is_verified(self, entry: Entry, gpu: str) -> bool:
        """Whether this very plan has been compared with PyTorch on this kind of GPU."""
        mark = self._mark(entry, gpu)
        return mark in self._verified or os.path.lexists(mark)

    def mark_verified(self, entry: Entry, gpu: str) -> None:
        self._verified.add(mark := self._mark(entry, gpu))
        with suppress(OSError):  # The next process then compares it again.
            mark.touch()

    def listing(self) -> list[Listed]:
        """Every entry, the most recently used first. No plan is read."""
        rows = []
        for path in self._existing_paths():
            facts: tuple[str | None, str | None, TensorRT | None] = None, None, None
            with suppress(OSError, InputError):
                record = _record(path)
                facts = record.label, record.target, record.tensorrt
            with suppress(OSError):
                rows.append(Listed(path.name, *facts, caches.bytes_in(path), path.lstat().st_mtime))
        return sorted(rows, key=lambda row: -row.last_used)

    def clear(self) -> list[str]:
        """Removes every entry. Returns the path of each that could not be removed, with the cause."""
        failures = []
        for path in self._existing_paths():
            try:
                with suppress(FileNotFoundError):
                    storage.remove(path)
            except OSError as error:
                failures.append(f"{path} ({_cause(error)})")
        self._sweep()
        self._unsaved.clear()
        return failures

    def _put(self, staging: Path, path: Path, key: str) -> None:
        for old in self._paths(_prefix(key)):
            if old == path or not _is_intact(old, key):
                with suppress(OSError):
                    storage.remove(old)
        if not _is_intact(path, key):  # On Windows an entry that is in use stays, and it serves as well.
            atomic_write.move(staging, path)

    def _lock(self, prefix: str) -> Path:
        return self.directory / f".trtquant-plans-{prefix}lock"

    def _paths(self, prefix: str = "") -> list[Path]:
        paths = self.directory.iterdir()
        return sorted(path for path in paths if path.name.startswith(prefix) and _ENTRY.fullmatch(path.name))

    def _existing_paths(self) -> list[Path]:
        with blaming_paths():
            return self._paths() if self.directory.exists() else []

    def _mark(self, entry: Entry, gpu: str) -> Path:
        digest = _digest(f"{entry.engine._manifest.plan_sha256} {gpu}")
        return self.directory / entry.name / f"verified-{digest[:24]}"

    def _make_directory(self) -> None:
        self.directory.mkdir(0o700 if self._must_be_private else 0o777, parents=True, exist_ok=True)
        self._check_private()

    def _check_private(self) -> None:
        """A plan is code, so no other user may be able to put one where it is found by default.

        On Windows, the user's cache directory inherits the permissions of their profile.
        """
        if sys.platform != "win32" and self._must_be_private:
            status = self.directory.stat()
            if status.st_uid == os.geteuid() and stat.S_IMODE(status.st_mode) & 0o077:
                with suppress(OSError):  # The file system may be read-only.
                    self.directory.chmod(stat.S_IMODE(status.st_mode) & 0o700)
                status = self.directory.stat()
            if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
                raise PermissionError("another user could put a plan there")

    def _sweep(self) -> None:
        """Removes what killed processes left. A running one holds its lock."""
        storage.sweep(self.directory)
        for path in self.directory.glob(self._lock("*-").name):
            with suppress(OSError), storage.locked(path, waits=False):
                pass

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)


def is_entry(path: Path) -> bool:
    """Whether this directory is an entry of a cache, or a copy of one."""
    return os.path.lexists(path / _RECORD) and os.path.lexists(path / MANIFEST)


def _checked(directory: object) -> Path:
    name = os.fspath(directory) if isinstance(directory, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise InputError(f"{directory!r:.200} is not a valid path. Give a directory for the plan cache.")
    path = expanded(name).absolute()
    with blaming_paths():
        if not (existing := storage.nearest_existing(path)).is_dir():
            raise InputError(f"{existing} is not a directory. Choose another place for the plan cache.")
        atomic_write.refuse_long_names(path, existing)
    return path


def _limit() -> int:
    if not (text := os.environ.get(LIMIT_VARIABLE, "").strip()):
        return DEFAULT_LIMIT
    if nbytes := byte_count(text):
        return nbytes
    raise InputError(f"{LIMIT_VARIABLE} is {text!r:.60}. Give a size above zero, such as 500MB or 10GiB.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _prefix(key: str) -> str:
    """Names are short because Windows limits a path to 260 characters. The record has the whole key."""
    return f"{_digest(key)[:24]}-"


def _name(key: str, variant: str) -> str:
    return f"{_prefix(key)}{_digest(variant)[:16]}.trtquant"


def _write(directory: Path, key: str, variant: str, engine: Engine, label: str) -> None:
    """Saves only the plan, since a sample would hold a value for each input, and the weights are inputs."""
    manifest = dataclasses.replace(engine._manifest, sample_sha256=None, tokenizer_sha256=None)
    storage.save(directory, manifest, {PLAN: engine.plan})
    label, sha256 = printable(label)[:_LABEL_LIMIT], _manifest_checksum(directory)
    record = _Record(key, variant, label, manifest.target, manifest.tensorrt, sha256)
    with atomic_write.replacing(directory / _RECORD) as file:
        file.write(f"{json.dumps(dataclasses.asdict(record), indent=2)}\n".encode())


def _load(path: Path, key: str) -> Entry | None:
    """Returns None if the entry is gone, as when another process has just dropped it."""
    engine = storage.despite_saves(path, lambda: _engine(path, key) if os.path.lexists(path) else None)
    if engine is None:
        return None
    built, release = engine._manifest.tensorrt, engine._manifest.trtquant_version
    trt = installed.tensorrt(built.flavour)
    if built != TensorRT(installed.flavour_of(trt), trt.__version__):
        raise InputError(f"it was built by TensorRT {built.version} ({built.flavour})")
    if release != __version__:
        raise InputError(f"it was built by trtquant {release}")
    return Entry(path.name, engine)


def _engine(path: Path, key: str) -> Engine:
    record = _record(path)
    if record.key != key or _name(key, record.variant) != path.name:
        raise InputError("it was stored under another name")
    if not (path / MANIFEST).is_file() or _manifest_checksum(path) != record.manifest_sha256:
        raise InputError(f"its {MANIFEST} is missing or has changed")
    return Engine.load(path)


def _is_intact(path: Path, key: str) -> bool:
    try:
        return _load(path, key) is not None
    except (OSError, TrtQuantError):
        return False


def _record(path: Path) -> _Record:
    if not (path / _RECORD).is_file():
        raise InputError(f"it has no {_RECORD}")
    with (path / _RECORD).open("rb") as file:
        try:
            return _RECORDS.validate_json(file.read(_RECORD_LIMIT))
        except ValidationError:
            raise InputError(f"its {_RECORD} is damaged") from None


def _manifest_checksum(directory: Path) -> str:
    with (directory / MANIFEST).open("rb") as file:
        return checksum(file)


def _cause(error: BaseException) -> str:
    """The cause alone. The advice in ``storage``'s errors is for an engine that the user saved."""
    error = error.__cause__ if isinstance(error.__cause__, OSError) else error
    text = getattr(error, "strerror", None) or str(error)
    return printable(text.removesuffix(f". {COPY_AGAIN}"))
