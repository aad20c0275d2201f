"""Work that outlives the request that began it."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from dd_harness.errors import HarnessError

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

    async def wait(self, timeout_s: float | None) -> None:
        """Wait for the tasks that are running now."""
        if self._tasks and timeout_s != 0:
            await asyncio.wait(self._tasks, timeout=timeout_s)

    async def finish(self) -> None:
        """Wait until no task is left, those that begin meanwhile included."""
        while self._tasks:
            await self.wait(None)

    async def close(self, grace_s: float = 0) -> None:
        """Wait for the tasks, and cancel those that outlast the grace."""
        await self.wait(grace_s)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, HarnessError):
            log.error("background work failed", exc_info=error)
