"""Keeps large calls out of the way of the others: in memory, and on the event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson

T = TypeVar("T")

SMALL_BYTES = 2**20
"""A body of up to this size takes no room, and so never waits for any."""
ON_THE_LOOP_BYTES = 2**17
"""Work on so many bytes takes a few milliseconds at most."""
MAX_PAGE_BYTES = 4 * 2**20
"""A page ends before the item that would take it past this, unless that is its first."""
BURST = 64
"""How many events are handled before other calls get their turn."""

Take = Callable[[int], Awaitable[None]]
"""Waits until there is room for so many more bytes."""

_HEAVY = ThreadPoolExecutor(2, "large")
"""Not the loop's own threads, which the ledger needs for every call."""


async def aside(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do work on `size` bytes, in a thread if they are many. It must change nothing shared."""
    if size <= ON_THE_LOOP_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_HEAVY, work, *arguments)


def size_of(*values: Any) -> int:
    """As JSON."""
    return len(orjson.dumps(values))


def weigh(*values: Any) -> int:
    """About their size as JSON, counted only as far as `aside` needs to know it."""
    size, unseen = 0, list(values)
    for item in unseen:  # it grows on the way
        if type(item) is str:
            size += len(item)
        elif isinstance(item, (dict, list, tuple)):
            size += 16 * len(item)
            if size <= ON_THE_LOOP_BYTES:
                unseen += item.values() if isinstance(item, dict) else item
        if size > ON_THE_LOOP_BYTES:
            break
    return size


class Room:
    """Bounds the bytes that large bodies hold together.

    The oldest may pass the limit, so that it ends and the others can go on.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self.shares: dict[Share, None] = {}
        """Those that hold any, oldest first."""
        self.freed = asyncio.Event()


class Share:
    """What one body holds of a room, until it is closed."""

    def __init__(self, room: Room, *, waits: bool = True) -> None:
        self._room = room
        self._waits = waits
        self._size = self._held = 0
        self._closed = False
        self.waiting = False

    async def take(self, size: int) -> None:
        room = self._room
        self._size += size
        if self._size <= SMALL_BYTES:
            return
        try:
            while not self._closed and not self._fits():
                self.waiting = True
                await room.freed.wait()
        finally:
            self.waiting = False
        if not self._closed:
            room.shares[self] = None
            room.held += self._size - self._held
            self._held = self._size

    def close(self) -> None:
        room, self._closed = self._room, True
        if self._held or self.waiting:
            room.held -= self._held
            room.shares.pop(self, None)
            room.freed.set()
            room.freed.clear()

    def _fits(self) -> bool:
        room = self._room
        is_oldest = next(iter(room.shares), self) is self
        return not self._waits or is_oldest or room.held + self._size - self._held <= room.limit
