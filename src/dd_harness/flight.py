"""One piece of work at a time, shared by all who need its result."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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
