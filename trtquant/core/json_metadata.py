"""Reads and validates JSON that comes from users' files, such as quantization configurations.

Sizes are limited, and every failure becomes an ``InputError`` that names the source and ends with ``advice``.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import regex
from pydantic import BaseModel, ConfigDict, ValidationError

from trtquant.core.errors import InputError
from trtquant.core.logs import progress

SIZE_LIMIT = 64 << 20
_PATTERN_LIMIT = 10_000
_FIX = "Fix it, or fetch the checkpoint again."


class Lenient(BaseModel):
    """A schema that ignores unknown fields, such as calibration settings. It coerces no value."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class Closed(Lenient):
    """A schema that refuses unknown fields, since one might change what the stored numbers mean."""

    model_config = ConfigDict(extra="forbid")


Schema = TypeVar("Schema", bound=BaseModel)


def parse(text: bytes | str, what: str, advice: str = _FIX) -> dict[str, Any]:
    """Parses a JSON object in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    if len(text) > SIZE_LIMIT:
        raise InputError(f"{what} is over the limit of {SIZE_LIMIT >> 20} MiB. {advice}")
    try:
        data = json.loads(text, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON ({str(error)[:200]}). {advice}") from error
    if not isinstance(data, dict):
        raise InputError(f"{what} is not a JSON object. {advice}")
    return data


def read(path: Path, advice: str = _FIX) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return parse(file.read(SIZE_LIMIT + 1), str(path), advice)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the path.") from error


@contextmanager
def for_transformers(directory: Path, others: Mapping[str, Path | bytes] | None = None) -> Iterator[Path]:
    """Yields a version of ``directory`` whose JSON files transformers can read.

    transformers reads only UTF-8 with no byte order mark, and silently skips some files in other encodings.
    If any file needs re-encoding, or ``others`` adds files, this is a temporary directory that links to the
    unchanged ones.
    """
    changed = dict(others or {})
    for path in filter(Path.is_file, directory.glob("*.json")):
        with path.open("rb") as file:
            if path.name not in changed and (encoding := json.detect_encoding(file.read(4))) != "utf-8":
                file.seek(0)
                changed[path.name] = file.read(SIZE_LIMIT).decode(encoding, "replace").encode()
    if not changed:
        yield directory
        return
    # Windows cannot remove a file that the loaded model still maps.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        for entry, content in ({path.name: path for path in directory.iterdir()} | changed).items():
            if isinstance(content, bytes):
                Path(name, entry).write_bytes(content)
            else:
                _link(content, Path(name, entry))
        yield Path(name)


def _link(source: Path, link: Path) -> None:
    """Windows lets few users make a symbolic link. A hard link works within a drive, and a copy anywhere."""
    with suppress(OSError):
        return link.symlink_to(source.absolute(), source.is_dir())
    if source.is_dir() and not source.name.startswith("."):  # .git may hold all the weights again.
        link.mkdir()
        for entry in source.iterdir():
            _link(entry, link / entry.name)
    elif source.is_file():
        with suppress(OSError):
            return link.hardlink_to(source.resolve())
        if source.stat().st_size > SIZE_LIMIT:
            progress.warning(f"{source} is copied to {link}, since no link can be made there.")
        shutil.copyfile(source, link)
    return None


def without_paths(data: Any) -> Any:
    """Removes the fields, at any depth, that hold a path on the author's machine."""
    if isinstance(data, list):
        return list(map(without_paths, data))
    if not isinstance(data, dict):
        return data
    return {key: without_paths(value) for key, value in data.items() if not _is_path(key, value)}


def _is_path(key: str, value: object) -> bool:
    """A label or a token can look like a path, as AudioSet's /m/09x0r does, so the key counts too."""
    if not isinstance(value, str) or key.isdigit():
        return False
    if not re.match(r"~?/[^/]+/|~\\|[A-Za-z]:[\\/]|\\\\[^\\]+\\", value):
        return key.endswith("name_or_path")
    if re.search("path|file|dir|folder|checkpoint", key):
        return True
    return not value.startswith("\\") and os.path.lexists(
        value
    )  # Looking for a share would contact its host.


def from_tensor(tensor: Any, what: str) -> dict[str, Any]:
    """Parses a JSON object from a tensor of UTF-8 bytes, which may be padded with zeros."""
    if tensor.element_size() != 1 or tensor.is_floating_point() or tensor.numel() > SIZE_LIMIT:
        raise InputError(f"{what} is not a tensor of at most {SIZE_LIMIT >> 20} MiB of bytes. {_FIX}")
    return parse(tensor.detach().cpu().numpy().tobytes().rstrip(b"\0"), what)


def validated(schema: type[Schema], data: object, what: str, advice: str = _FIX) -> Schema:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        # For a union, pydantic adds the name of the member type to the path, which would only confuse.
        parts = (part for part in map(str, first["loc"]) if not part.startswith(("constrained-", "literal[")))
        field = ".".join(parts)[:200]
        if first["type"] == "extra_forbidden":
            raise InputError(
                f"{what} has the field {field}, which trtquant does not know, and which may change the "
                "numbers. Save the checkpoint without that option."
            ) from error
        found = "missing" if first["type"] == "missing" else repr(first["input"])[:80]
        raise InputError(
            f"in {what}, {field or 'the value'} is {found}, which trtquant cannot use ({first['msg']}). "
            + advice
        ) from error


def lowered(data: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Drops null values, and lowercases the values of ``keys``, which their libraries accept in any case."""
    return {k: v.lower() if k in keys and isinstance(v, str) else v for k, v in data.items() if v is not None}


def matches(pattern: str, name: str) -> bool:
    """Like ``re.match``, but for a pattern from a file, which may be malformed or never finish."""
    try:
        if len(pattern) > _PATTERN_LIMIT or regex.search(r"\{[\d,]*\d{4}", pattern):
            raise regex.error("too large")
        return regex.match(pattern, name, timeout=1) is not None
    except (regex.error, TimeoutError, RecursionError) as error:
        raise InputError(f"the pattern {pattern[:80]!r} cannot be used ({error}). Simplify it.") from error


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if data.setdefault(key, value) is not value and data[key] != value:
            raise ValueError(f"{key!r} is given twice")
    return data
