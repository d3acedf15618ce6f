"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """``Path.expanduser`` raises on an unknown user, where this leaves the name as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
