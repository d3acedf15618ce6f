"""Sizes as users write them: ranges such as ``512`` or ``256..512..1024``, and bytes such as ``8GB``."""

import numbers
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ELEMENT_LIMIT = 2**31 - 1
"""The most elements that TensorRT allows in one tensor."""
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}


def byte_count(text: str) -> int | None:
    """Parses the likes of ``1000``, ``8e9``, ``500MB`` and ``1.5 GiB``. Anything else gives None."""
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?(?:e[0-9]{1,2})?) *([a-z]*)", text.strip().lower())
    return round(float(found[1]) * _UNITS[found[2]]) if found and found[2] in _UNITS else None


@dataclass(frozen=True)
class SizeRange:
    """The min, opt and max of one axis in an optimization profile."""

    low: int
    usual: int
    """The size that the engine is tuned for."""
    high: int

    @classmethod
    def of(cls, given: object, usual: int) -> "SizeRange":
        """Parses a user's range, or raises a ValueError. If it has no usual size, the nearest to ``usual`` is
        taken.
        """
        if isinstance(given, str) and re.fullmatch(r"[0-9]{1,10}(\s*\.\.\s*[0-9]{1,10}){0,2}", given.strip()):
            given = [int(size.strip()) for size in given.split("..")]
        sizes: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        is_whole = all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in sizes)
        if not (is_whole and 1 <= len(sizes) <= 3):
            raise ValueError(f"{given!r} is not SIZE, MIN..MAX or MIN..USUAL..MAX")
        low, high = int(sizes[0]), int(sizes[-1])
        if sizes != sorted(sizes) or low < 1:
            raise ValueError(f"the sizes in {'..'.join(map(str, sizes))} must be 1 or more, and rise")
        return cls(low, int(sizes[1]) if len(sizes) == 3 else min(high, max(low, usual)), high)

    @property
    def is_dynamic(self) -> bool:
        return self.low < self.high

    @property
    def example(self) -> int:
        """The size to export with. It is at least 2, since export makes an axis of size 1 static."""
        return max(self.usual, 2) if self.is_dynamic else self.usual

    def __iter__(self) -> Iterator[int]:
        return iter((self.low, self.usual, self.high))

    def __str__(self) -> str:
        return f"{self.low}..{self.high}" if self.is_dynamic else str(self.low)
