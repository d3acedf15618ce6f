"""The text that ModelOpt calibrates a language model on."""

import codecs
import json
from importlib import resources
from pathlib import Path

from trtquant.errors import InputError, about

SIZE_LIMIT = 1 << 20


def read_text(path: Path | None) -> str:
    """The user's file, or our own text. A file is plain text, or JSON lines with a "text" field."""
    if path is None:
        return resources.files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")
    with about(path):
        text = _decode(_read(path)).replace("\r\n", "\n").replace("\r", "\n")
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            lines = enumerate(text.split("\n"), start=1)
            text = "\n\n".join(_sample(number, line) for number, line in lines if line.strip())
        if not text.strip():
            raise InputError("it is empty. Give a file of text like that which the model will see.")
        return text.strip()


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}. Give --calibration a text file.") from error
    if len(data) > SIZE_LIMIT:
        raise InputError(
            f"it is over the limit of {SIZE_LIMIT >> 20} MiB. A part of it is enough to calibrate."
        )
    return data


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"byte {error.start} is not {error.encoding} text. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        raise InputError("it is not a text file. Save the text as UTF-8.")
    return text


def _sample(number: int, line: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        raise InputError(f'line {number} is not JSON with a "text" field. Mend it, or give plain text.')
    return text
