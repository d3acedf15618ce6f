"""A range of sizes, as users write it: ``512``, ``256..1024`` or ``256..512..1024``."""

import numbers
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ELEMENT_LIMIT = 2**31 - 1
"""The most elements that TensorRT allows in one tensor."""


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
