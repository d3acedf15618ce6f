"""Lets several models, such as those of a pipeline, take turns in one budget of GPU memory."""

import threading
import weakref
from typing import Protocol


class Tenant(Protocol):
    @property
    def held_bytes(self) -> int: ...

    def reset(self) -> None: ...


class Neighbours:
    """They all use one lock, since each may free the memory of another."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.members: weakref.WeakSet[Tenant] = weakref.WeakSet()

    def held_beside(self, asking: Tenant) -> int:
        return sum(member.held_bytes for member in self.members if member is not asking)

    def make_room(self, asking: Tenant) -> bool:
        """Sends the largest other model back to the host. False means that no other is on the GPU."""
        others = [member for member in self.members if member is not asking and member.held_bytes]
        if others:
            max(others, key=lambda member: member.held_bytes).reset()
        return bool(others)
