"""Work that nobody waits for, done by this process or, with a database, by any replica."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from dd_harness.background import Background
from dd_harness.errors import HarnessError, Refused
from dd_sdk.documents import Json

MAX_WAITING = 1024
"""Jobs of one name and key, in memory."""
RETRY_S = 1.0

T = TypeVar("T")
Work = Callable[..., Awaitable[None]]
Argument = str | int | None

log = logging.getLogger(__name__)


class Jobs(Protocol):
    """A job only says where to look: the ledger says what is left to do.

    One process loses its jobs when it ends. With replicas, a job that was cut off begins again on
    another, even while a paused replica is still at it. So work must be safe to repeat. Work that
    raises is logged, and not repeated.
    """

    def define(self, name: str, work: Work, *, grace_s: float = 0, on_loss: bool = False) -> None:
        """Before `start`. Jobs with a grace, which no other process could do, outlast `stop`.

        With `on_loss` it is deferred whenever a replica has gone, to find what that left undone.
        """

    async def defer(self, name: str, key: str, /, **arguments: Argument) -> None:
        """Jobs of one name and key run one at a time, in order. Raises `Refused`.

        A job is dropped if its equal is still waiting. Arguments hold no user's text in the clear.
        """

    async def defer_here(self, name: str, key: str, /, **arguments: Argument) -> None:
        """For work that needs this process's memory. Another gets it only once it was cut off."""

    async def pending(self, name: str, key: str) -> bool:
        """Whether such a job is waiting or running."""

    async def start(self) -> None: ...

    async def stop(self) -> None:
        """Cancel the jobs that this process is doing, and take no more."""

    async def close(self) -> None: ...


async def perform(name: str, work: Work, arguments: Json) -> None:
    try:
        await work(**arguments)
    except Exception as error:
        unforeseen = not isinstance(error, HarnessError)
        log.error("the job %r failed: %s", name, error, exc_info=unforeseen)


async def despite_outage(step: Callable[[], Awaitable[T]]) -> T:
    """For a step of work that no sweep would find again."""
    while True:
        try:
            return await step()
        except Refused as refused:
            if refused.slug != "ledger-unavailable":
                raise
        await asyncio.sleep(RETRY_S)


class _Kind:
    def __init__(self, work: Work, grace_s: float) -> None:
        self.work = work
        self.grace_s = grace_s
        self.waiting: dict[str, deque[Json]] = {}
        self.running = Background()


class LocalJobs:
    """Each job is a task of this process."""

    def __init__(self) -> None:
        self._kinds: dict[str, _Kind] = {}
        self._stopped = False

    def define(self, name: str, work: Work, *, grace_s: float = 0, on_loss: bool = False) -> None:
        self._kinds[name] = _Kind(work, grace_s)

    async def defer(self, name: str, key: str, /, **arguments: Argument) -> None:
        kind = self._kinds[name]
        if self._stopped and not kind.grace_s:
            return
        if key not in kind.waiting:
            kind.waiting[key] = deque()
            kind.running.spawn(self._do_all(name, key))
        if arguments not in kind.waiting[key]:
            if len(kind.waiting[key]) >= MAX_WAITING:
                raise Refused("overloaded", f"{MAX_WAITING} jobs named {name!r} are waiting")
            kind.waiting[key].append(arguments)

    defer_here = defer

    async def pending(self, name: str, key: str) -> bool:
        return key in self._kinds[name].waiting

    async def start(self) -> None:
        """A job begins when it is deferred."""

    async def stop(self) -> None:
        self._stopped = True
        for kind in self._kinds.values():
            if not kind.grace_s:
                await kind.running.close()

    async def close(self) -> None:
        await self.stop()
        for kind in self._kinds.values():
            await kind.running.close(kind.grace_s)

    async def _do_all(self, name: str, key: str) -> None:
        kind = self._kinds[name]
        try:
            while kind.waiting[key]:
                await perform(name, kind.work, kind.waiting[key].popleft())
        finally:
            del kind.waiting[key]
