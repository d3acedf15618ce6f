"""Identifies the files that trtquant wrote in an engine's directory, so that a save replaces no others."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from trtquant.core.mapped_files import checksum

PLAN, TOKENIZER, SAMPLE, MANIFEST = "model.plan", "model.tokenizer", "model.sample", "engine.json"
CHECKSUM_KEYS = {PLAN: "plan_sha256", TOKENIZER: "tokenizer_sha256", SAMPLE: "sample_sha256"}
"""The field of engine.json that holds each file's checksum."""
MANIFEST_LIMIT = 64 << 20
_OPENING = r'\s*\{\s*"format_version": ?\d+,\s*"target": ?"sm\d+",\s*"tensorrt": ?\{'
OPTIONAL = {TOKENIZER: rb'\{"\w+\.json":\{', SAMPLE: rb'(?s).{8}\{"__metadata__":\{"trtquant":'}
"""The files that only some engines have, each with a pattern for its first bytes."""
_PLAN_LENGTH = slice(16, 24)
"""The bytes of a TensorRT plan's header that hold its length."""


@dataclass(frozen=True)
class Record:
    """The checksums and the plan size that an engine.json records.

    They are found by a text search, because the file may be truncated or come from a newer release.
    """

    checksums: dict[str, str]
    plan_bytes: int | None

    @classmethod
    def of(cls, directory: Path) -> "Record | None":
        """Returns None if there is no engine.json, or if trtquant did not write it."""
        if not (directory / MANIFEST).is_file():
            return None
        with (directory / MANIFEST).open("rb") as file:
            data = file.read(MANIFEST_LIMIT)
        text = data.decode(json.detect_encoding(data), "replace")

        def value(key: str) -> str:
            found = re.search(rf'"{key}"\s*:\s*"?([\w.]+)', text)
            return found[1] if found else ""

        is_marked = value("format_version") and (value("plan_sha256") or value("trtquant_version"))
        if not (is_marked or re.match(_OPENING, text)):
            return None
        stated = {name: value(key) for name, key in CHECKSUM_KEYS.items()}
        checksums = {name: sha for name, sha in stated.items() if re.fullmatch("[0-9a-f]{64}", sha)}
        size = value("plan_bytes")
        return cls(checksums, int(size) if re.fullmatch("[0-9]{1,19}", size) else None)

    def covers(self, path: Path) -> bool:
        """Whether this is the file that trtquant saved, intact or damaged, and not a different one."""
        if not path.is_file():
            return False
        if path.name not in self.checksums:
            return path.name not in OPTIONAL
        with path.open("rb") as file:
            start, size = file.read(128), file.seek(0, 2)
            if path.name == PLAN:
                resembles = self.plan_bytes in (size, int.from_bytes(start[_PLAN_LENGTH], "little"))
            else:
                resembles = re.match(OPTIONAL[path.name], start) is not None
            return size == 0 or resembles or checksum(file) == self.checksums[path.name]
