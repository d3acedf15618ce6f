"""Chooses which blocks stay on the GPU. It is arithmetic on sizes, and touches no tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trtquant.core.errors import InputError
from trtquant.core.wording import size

SLOTS = 2
"""A streamed block runs from one slot of GPU memory while the next one is copied into the other."""


@dataclass(frozen=True)
class Schedule:
    streamed: tuple[int, ...]
    """The indices of the blocks that are copied to the GPU for each call."""
    slot_bytes: int
    gpu_bytes: int
    """Everything that counts toward the budget: what stays on the GPU, and the slots."""


def least_budget(sizes: Sequence[int], fixed: int = 0) -> int:
    """The least that ``schedule`` accepts. One large block costs less if it stays than slots of its size."""
    return fixed + min(SLOTS * slot + sum(n for n in sizes if n > slot) for slot in {0, *sizes})


def schedule(sizes: Sequence[int], budget: int, fixed: int = 0) -> Schedule:
    """``sizes`` has each block's bytes that can be streamed, and ``fixed`` the bytes that must stay."""
    total = fixed + sum(sizes)
    for streamed in _choices(sizes):
        moved = [sizes[i] for i in streamed]
        slot = max(moved, default=0)
        if (used := total - sum(moved) + SLOTS * slot) <= budget:
            return Schedule(streamed, slot, used)
    least = least_budget(sizes, fixed)
    raise InputError(
        f"offload={budget} is too little GPU memory for the blocks' weights. They need at least {least} "
        f'bytes ({size(least)}) at a time. Give that or more, or offload="auto".'
    )


def _choices(sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Ever more blocks at even distances, first among all blocks, and then without the largest.

    Each choice ends with the last block, so that the first blocks of a pass run during its first copy. The
    first block is chosen only with all the others, because step caches call its layers from outside.
    """
    yield ()
    for largest in sorted(set(sizes), reverse=True):
        among = [i for i, n in enumerate(sizes) if 0 < n <= largest]
        for count in range(1, len(among) + 1):
            yield tuple(among[((i + 1) * len(among) - 1) // count] for i in range(count))
