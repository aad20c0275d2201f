"""Work that runs beside a request: background tasks, work that callers share, and jobs."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, Protocol, TypeVar

from dd_harness.base.errors import HarnessError, Refused
from dd_sdk.documents import Json

T = TypeVar("T")

log = logging.getLogger(__name__)


class Background:
    """Keeps tasks alive until they end, and logs the ones that break."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def to_its_end(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """The work goes on even if its waiter gives up."""
        return asyncio.shield(self.spawn(work))

    async def wait(self, timeout_s: float | None) -> None:
        """Wait for the tasks that are running now."""
        if self._tasks and timeout_s != 0:
            await asyncio.wait(self._tasks, timeout=timeout_s)

    async def finish(self) -> None:
        """Wait until no task is left, those that begin meanwhile included."""
        while self._tasks:
            await self.wait(None)

    async def close(self, grace_s: float = 0) -> None:
        """Wait for the tasks and any that begin, and cancel those that outlast the grace."""
        if grace_s:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace_s):
                    await self.finish()
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def wind_down(self, patience_s: float) -> None:
        """Wait until no task has ended for so long, and cancel the rest."""
        while self._tasks:
            ended, _ = await asyncio.wait(
                self._tasks, timeout=patience_s, return_when=asyncio.FIRST_COMPLETED
            )
            if not ended:
                await self.close()

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, HarnessError):
            log.error("background work failed", exc_info=error)


class Worker:
    """A thread for work that every call waits for. An executor takes 0.1 ms longer each way."""

    def __init__(self, name: str) -> None:
        self._queue = SimpleQueue[tuple[asyncio.Future[None], Callable[[], None]] | None]()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def do(self, work: Callable[[], None]) -> asyncio.Future[None]:
        """It is done even if its waiter gives up."""
        self._queue.put((done := asyncio.Future[None](), work))
        return done

    def close(self) -> None:
        self._queue.put(None)

    def _work(self) -> None:
        for done, work in iter(self._queue.get, None):
            failure = None
            try:
                work()
            except Exception as error:
                failure = error
            with suppress(RuntimeError):  # the loop has ended
                done.get_loop().call_soon_threadsafe(_settle, done, failure)
            del done, work, failure  # they hold words that may be erased before the next work


def _settle(waited: asyncio.Future[T], outcome: T | Exception) -> None:
    if waited.done():  # its waiter gave up
        return
    if isinstance(outcome, Exception):
        waited.set_exception(outcome)
    else:
        waited.set_result(outcome)


class Flight(Generic[T]):
    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._work = work
        self._task: asyncio.Task[T] | None = None

    def start(self) -> asyncio.Task[T]:
        """Begin the work unless it is under way. Only those who wait hear of a failure."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._task

    async def result(self) -> T:
        """A waiter that gives up does not stop the work for the others."""
        return await asyncio.shield(self.start())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()


Asked = TypeVar("Asked")
Answer = TypeVar("Answer")

QUIET_TURNS = 6
"""Of the event loop, with no new caller, close a group. A call that has arrived needs so many."""
MAX_OPEN_S = 0.02


def afterwards(work: Callable[[], None], turns: int = QUIET_TURNS) -> None:
    """Once the calls that are ready now have sent what they have to send."""
    if turns:
        asyncio.get_running_loop().call_soon(afterwards, work, turns - 1)
    else:
        work()


class Grouped(Generic[Asked, Answer]):
    """One group is served at a time. A caller never joins one that has begun."""

    def __init__(
        self,
        serve: Callable[[list[Asked]], Awaitable[Sequence[Answer | Exception]]],
        background: Background,
        at_most: int | None = None,
    ) -> None:
        self._serve = serve
        self._background = background
        self._at_most = at_most
        self._had_company = False
        self._waiting: list[tuple[Asked, asyncio.Future[Answer]]] = []
        self._serving: asyncio.Task[None] | None = None

    def ask(self, asked: Asked) -> asyncio.Future[Answer]:
        """A caller that gives up is served all the same."""
        answer: asyncio.Future[Answer] = asyncio.Future()
        self._waiting.append((asked, answer))
        if self._serving is None or self._serving.done():
            self._serving = self._background.spawn(self._serve_all())
        return answer

    async def _serve_all(self) -> None:
        while self._waiting:
            await self._let_others_join()
            group = self._waiting[: self._at_most]
            del self._waiting[: len(group)]
            self._had_company = len(group) > 1
            outcomes: Sequence[Answer | Exception]
            try:
                outcomes = await self._serve([asked for asked, _ in group])
            except Exception as error:
                outcomes = [error] * len(group)
            for (_, answer), outcome in zip(group, outcomes, strict=True):
                _settle(answer, outcome)

    async def _let_others_join(self) -> None:
        """Only for work that is ready, never on a timer. A large group costs less for each."""
        quiet, until = 0, time.monotonic() + MAX_OPEN_S
        while quiet < (QUIET_TURNS if self._had_company else 1) and time.monotonic() < until:
            before = len(self._waiting)
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._waiting) == before else 0


MAX_WAITING = 1024
"""Jobs of one name and key, in memory."""
RETRY_S = 1.0
Work = Callable[..., Awaitable[None]]
Argument = str | int | None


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
