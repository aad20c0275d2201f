"""Wakes a workflow's run when a step that it waits for has been decided, and ends its leftovers.

Such a run is `durable`: it keeps its own account in the ledger, and can go on from there. A step
is only ever resumed by its parent, so it keeps its lineage, its budgets and its parent's deadline.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from dd_harness.base.errors import Refused
from dd_harness.base.jobs import RETRY_S, Background, Jobs
from dd_harness.conductor.recorder import PAUSE, Recorder
from dd_harness.conductor.run import WITH_PARENT, Live
from dd_harness.domain.failure import Failure
from dd_harness.ledger import kinds, listing
from dd_harness.ledger.record import WAITING, WORKING, Record
from dd_harness.ledger.store import Conflict, Query, Store

_OPEN = (WORKING, WAITING)


def is_paused(record: Record) -> bool:
    """It waits for its steps' reviews, and is no review itself."""
    return record.state == WAITING and kinds.PAUSE.of(record.answer) is not None


class Pauses:
    def __init__(
        self,
        store: Store,
        live: Live,
        recorder: Recorder,
        resume: Callable[[Record], Awaitable[Record]],
        jobs: Jobs,
    ) -> None:
        jobs.define("workflow", self._keep_looking)
        jobs.define("workflows", self._wake_all, on_loss=True)
        self._jobs = jobs
        self._store = store
        self._live = live
        self._recorder = recorder
        self._resume = resume
        self._waking = Background()
        self._open = False

    async def start(self) -> None:
        self._open = True
        self._waking.spawn(self._wake_all())

    async def close(self) -> None:
        self._open = False
        await self._waking.close(grace_s=1)

    def hear(self, record: Record) -> None:
        if record.kind == "step":
            self.hand_to_parent(record)
        if record.durable:
            self._wake(record.id)

    def hand_to_parent(self, step: Record) -> Record:
        if step.parent:
            self._wake(step.parent)
        return step

    async def may_go_on(self, record: Record) -> bool:
        if not is_paused(record):
            return False
        for name in record.awaits:
            step = await Record.load(self._store, name)
            if step is None or step.state != WAITING or await self.may_go_on(step):
                return True
        return False

    def _wake(self, invocation_id: str) -> None:
        run = self._live.runs.get(invocation_id)
        if self._open and not (run and run.takes_children):  # its own ending will wake it
            self._waking.spawn(_retrying(partial(self._defer, invocation_id)))

    async def _wake_all(self) -> None:
        """A process may have ended between a step's ending and its workflow's job."""

        async def one_by_one() -> None:
            async for row in listing.rows(self._store, Query(states=[WAITING], tag=PAUSE)):
                await self._defer(row.id)

        await _retrying(one_by_one)

    async def _defer(self, invocation_id: str) -> None:
        await self._jobs.defer("workflow", invocation_id, id=invocation_id)

    async def _keep_looking(self, id: str) -> None:
        await _retrying(partial(self._look, id))

    async def _look(self, invocation_id: str) -> None:
        if run := self._live.runs.get(invocation_id):
            await run.ended.wait()
        record = await Record.load(self._store, invocation_id)
        if record is None:
            return
        if record.state not in _OPEN:
            await self._end_steps(record)
        elif record.kind == "step":
            self.hand_to_parent(record)
        elif await self.may_go_on(record):
            try:
                await self._resume(record)
            except Refused as refused:
                if refused.slug != "unknown-agent":
                    raise
                gone = Failure("agent-not-permitted", "the workflow is no longer registered", True)
                await self._recorder.settle(record, gone)

    async def _end_steps(self, parent: Record) -> None:
        """Nobody should be asked to approve what no workflow will use."""
        async for row in listing.rows(self._store, Query(parent=parent.id, states=_OPEN)):
            step = await Record.load(self._store, row.id)
            if step and step.state in _OPEN and step.id not in self._live.runs:
                why = Failure(WITH_PARENT.slug, WITH_PARENT.detail, step.called)
                with suppress(Conflict):
                    await self._recorder.settle(step, why)


async def _retrying(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await work()
        except (Conflict, Refused):  # the run moved on, or the harness is busy
            await asyncio.sleep(RETRY_S)
