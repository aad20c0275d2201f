"""Starts and stops the parts of a harness, in order."""

from collections.abc import Awaitable, Callable, Coroutine

from dd_harness.base.jobs import Background, Jobs
from dd_harness.conductor.run import Live, Update
from dd_harness.domain.failure import Failure
from dd_harness.ledger.record import Record

Step = Callable[[], Awaitable[object]]


class Lifetime:
    def __init__(self, live: Live, jobs: Jobs) -> None:
        self.runs = Background()
        """Each run executes in a task of its own, so a caller that hangs up does not stop it."""
        self.started = False
        self.closing = False
        """It takes no new work."""
        self.cut_off = False
        """The grace has ended, and the runs that are left are interrupted."""
        self._live = live
        self._jobs = jobs
        self._starts: list[Step] = []
        self._chores: list[Callable[[], Coroutine[None, None, None]]] = []
        self._stops: list[Step] = []
        self._closes: list[Step] = []
        self._doing_chores = Background()

    def attach(
        self,
        *,
        hear: Callable[[Record], None] | None = None,
        follow: Callable[[str, Update], None] | None = None,
        start: Step | None = None,
        chore: Callable[[], Coroutine[None, None, None]] | None = None,
        stop: Step | None = None,
        close: Step | None = None,
    ) -> None:
        """Give a part its place. Parts start in the order given, and close in the reverse order.

        `hear` is told of each run that has ended or begun to wait, and `follow` of every update,
        with its task's id. Neither may block or raise. A `chore` runs from start-up until shutdown
        begins. `stop` comes before the last runs have ended, and `close` after them.
        """
        self._live.readers += [hear] if hear else []
        self._live.listeners += [follow] if follow else []
        self._starts += [start] if start else []
        self._chores += [chore] if chore else []
        self._stops += [stop] if stop else []
        self._closes += [close] if close else []

    async def start(self) -> None:
        self.started = True
        for start in self._starts:
            await start()
        for chore in self._chores:
            self._doing_chores.spawn(chore())
        await self._jobs.start()

    async def drain(self, grace_s: float) -> None:
        """Take no new work, let runs end, and interrupt those that outlast the grace."""
        self.closing = True
        await self._jobs.stop()
        await self.runs.wait(grace_s)
        self.cut_off = True
        for run in self._live.runs.values():
            run.stop(Failure("run-interrupted", "the harness was shut down", acted=True))
        await self.runs.close(grace_s=5)

    async def close(self, grace_s: float) -> None:
        await self._doing_chores.close()
        while self._stops:
            await self._stops.pop(0)()
        await self.drain(grace_s)
        while self._closes:
            await self._closes.pop()()
