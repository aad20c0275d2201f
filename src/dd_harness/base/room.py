"""Keeps large calls out of the way of the others: in memory, and on the event loop."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from contextvars import ContextVar
from itertools import takewhile
from typing import Any, Literal, TypeVar

import orjson
from pydantic import BaseModel

from dd_harness.base.errors import Refused
from dd_sdk.documents import parsed_size

T = TypeVar("T")

SMALL_BYTES = 2**20
"""A body of up to this size never waits for larger ones. Nor do values that take this much."""
_FEW_BYTES = SMALL_BYTES // 16
"""The values of so much JSON cannot take more than `SMALL_BYTES`."""
ON_THE_LOOP_BYTES = 2**17
"""Work on so many bytes takes a few milliseconds at most."""
MAX_PAGE_BYTES = 4 * 2**20
"""A page ends before the item that would take it past this, unless that is its first."""
ROOM_WAIT_S = 120
"""How long a request waits for room before it is refused."""
STALLED_S = 5
"""How long bodies wait before they count as being in each other's way."""
SMALL_TABLE_S = 5
"""How long a body that is not large may hold room. Bursts take turns, and long runs block none."""
UNSENT_S = 10
"""How long a caller that reads a large answer slowly may keep other large answers waiting."""
BURST = 64
"""How many events are handled before other calls get their turn."""


_THREADS = 2
_HEAVY = ThreadPoolExecutor(_THREADS, "large")
"""Not the loop's own threads, which small calls need."""


async def aside(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Do work on `size` bytes, in a thread if they are many. It must change nothing shared."""
    if size <= ON_THE_LOOP_BYTES:
        return work(*arguments)
    return await heavy(work, *arguments)


async def heavy(work: Callable[..., T], *arguments: Any) -> T:
    """`aside`, for work that is known to be large."""
    loop = asyncio.get_running_loop()
    async with _free_threads(loop):
        return await loop.run_in_executor(_HEAVY, work, *arguments)


@functools.lru_cache(4)
def _free_threads(_: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """The loop hands out each piece of work. Threads with a queue would keep it from the GIL."""
    return asyncio.Semaphore(_THREADS)


async def in_thread(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """`aside`, for work that is too slow for the loop even on few bytes."""
    return await (heavy if size > ON_THE_LOOP_BYTES else asyncio.to_thread)(work, *arguments)


def size_of(*values: Any) -> int:
    """As JSON."""
    return len(orjson.dumps(values))


def weigh(*values: Any) -> int:
    """`size_of`, for values that may be no JSON. Those count as large, and the work says why."""
    try:
        return size_of(*values)
    except orjson.JSONEncodeError:
        return ON_THE_LOOP_BYTES + 1


def is_large(*values: Any) -> bool:
    return weigh(*values) > ON_THE_LOOP_BYTES


class Page:
    """Says where a page of a list ends: after `limit` items, or at `MAX_PAGE_BYTES`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._count = self._size = 0

    def has_room_for(self, item: object) -> bool:
        """The item is a model or JSON."""
        self._count += 1
        self._size += size_of(item.model_dump(mode="json") if isinstance(item, BaseModel) else item)
        return self._count == 1 or (self._count <= self._limit and self._size <= MAX_PAGE_BYTES)

    def of(self, items: Iterable[T]) -> list[T]:
        return list(takewhile(self.has_room_for, items))


class Room:
    """Bounds the bytes that large bodies hold together, and the memory of their parsed values.

    A table takes three times the memory of as much text. Values have a bound of their own, or
    bodies that wait to be parsed would fill the room.

    The oldest may pass the limit, so that it ends and the others can go on. It may be a stream
    that lasts an hour, so after `STALLED_S` the largest of those that wait may pass too.

    What a holder waits for must use another room, or the two could wait for each other.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = {"bytes": 0, "values": 0}
        self.shares: dict[Share, None] = {}
        """Those that hold any, oldest first."""
        self.let_through: Share | None = None
        self.freed = asyncio.Event()

    @functools.cached_property
    def for_small_tables(self) -> "Room":
        """For the values of bodies that are not large, so that they never wait for large ones."""
        return Room(self.limit)


class Share:
    """What one body holds of a room, until it is closed."""

    def __init__(self, room: Room, patience_s: float | None = None) -> None:
        """A wait that outlasts the patience raises `Refused`."""
        self._room, self._patience_s = room, patience_s
        self._size = {"bytes": 0, "values": 0}
        self._held: dict[str, int] = {}
        self._while_small: Share | None = None
        self._closed = self._waiting = False
        self._waits = 0

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def holding(self) -> bool:
        return bool(self._held or (self._while_small and self._while_small.holding))

    @property
    def waiting(self) -> bool:
        return self._waiting or bool(self._while_small and self._while_small.waiting)

    @property
    def waits(self) -> int:
        """How often it has had to wait."""
        return self._waits + (self._while_small.waits if self._while_small else 0)

    async def take(self, size: int, of: Literal["bytes", "values"] = "bytes") -> None:
        """Waits until there is room for so many more."""
        self._size[of] += size
        if self._size["bytes"] <= SMALL_BYTES or self._size[of] <= self._held.get(of, SMALL_BYTES):
            return
        if self._while_small:  # or small bodies would wait for as long as this one does
            self._while_small.close()
        if not self._fits(of):
            await self._wait(of)
        if not self._closed:
            self._room.shares[self] = None
            self._room.held[of] += self._size[of] - self._held.get(of, 0)
            self._held[of] = self._size[of]

    async def take_values(self, *written: bytes) -> None:
        """Waits until there is room to parse this JSON, whose bytes have been taken."""
        if self._size["bytes"] <= _FEW_BYTES or self._closed:
            return
        size = await aside(sum(map(len, written)), sum, map(parsed_size, written))
        await self.take(size, "values")
        if not (self._closed or self._held):
            small = self._while_small or Share(self._room.for_small_tables, self._patience_s)
            self._while_small, was_holding = small, small.holding
            await small.take(size)
            if small.holding and not was_holding:
                asyncio.get_running_loop().call_later(SMALL_TABLE_S, small.close)

    def start_again(self) -> None:
        """What comes next takes the place of all so far, and so has its room."""
        self._size = dict.fromkeys(self._size, 0)
        if self._while_small:
            self._while_small.start_again()

    def close(self) -> None:
        room, self._closed = self._room, True
        if self._while_small:
            self._while_small.close()
        if self._held or self._waiting:
            while self._held:
                of, size = self._held.popitem()
                room.held[of] -= size
            room.shares.pop(self, None)
            if room.let_through is self:
                room.let_through = None
            room.freed.set()
            room.freed.clear()

    async def _wait(self, of: str) -> None:
        self._waiting, self._waits = True, self._waits + 1
        try:
            async with asyncio.timeout(self._patience_s):
                while not self._fits(of):
                    await self._wait_a_while(of)
        except TimeoutError:
            cause = f"other large requests left no room in {self._patience_s} s"
            raise Refused("overloaded", f"{cause} (max_bytes_in_flight)") from None
        finally:
            self._waiting = False

    async def _wait_a_while(self, of: str) -> None:
        room = self._room
        try:
            async with asyncio.timeout(STALLED_S):
                while not self._fits(of):
                    await room.freed.wait()
        except TimeoutError:
            waiting = (share for share in room.shares if share._waiting)
            largest = max(waiting, key=lambda share: sum(share._held.values()), default=None)
            if not room.let_through and self is largest:
                room.let_through = self

    def _fits(self, of: str) -> bool:
        room = self._room
        others = room.held[of] - self._held.get(of, 0)
        may_pass = self._closed or self in (next(iter(room.shares), self), room.let_through)
        return may_pass or not others or others + self._size[of] <= room.limit


class Unsent:
    """The shares of one call, which keep their room until its answer has been sent."""

    def __init__(self) -> None:
        self._shares: list[Share] = []
        self._is_sent = False

    def keep(self, share: Share) -> Share:
        if self._is_sent or share.waiting:
            share.close()
        else:
            self._shares.append(share)
        return share

    def ready(self) -> None:
        """From now on it is the caller who takes the time, and may have `UNSENT_S`."""
        for share in self._shares:
            if share.holding:
                asyncio.get_running_loop().call_later(UNSENT_S, share.close)

    def close(self) -> None:
        self._is_sent = True
        while self._shares:
            self._shares.pop().close()


READING = ContextVar[Share | None]("reading", default=None)


@contextmanager
def reading(share: Share) -> Iterator[Share]:
    """Each stored run that is read in the block takes room, in place of the one before."""
    before = READING.set(share)
    try:
        yield share
    finally:
        READING.reset(before)


@asynccontextmanager
async def room_to_read() -> AsyncIterator[Share]:
    """For one stored run. Where nobody keeps room for it, large runs are read one at a time."""
    if (share := READING.get()) and not share.closed:
        share.start_again()
        yield share
    else:
        with closing(Share(_room_for_one(asyncio.get_running_loop()), ROOM_WAIT_S)) as turn:
            yield turn
            had_turn = turn.holding
        if had_turn:  # those who wait come before this task's next read
            await asyncio.sleep(0)


@functools.lru_cache(4)
def _room_for_one(_: asyncio.AbstractEventLoop) -> Room:
    return Room(0)
