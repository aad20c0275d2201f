"""Follows a run or a task from any replica: its states in the ledger, its output at its holder."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING

from dd_harness.agents.output import Output
from dd_harness.replicas import updates
from dd_harness.runs.record import WORKING, Record
from dd_harness.runs.run import Began, Live, Watcher
from dd_harness.store.protocol import Query, Reader

if TYPE_CHECKING:
    from dd_harness.replicas.others import Replicas

FIRST_LOOK_S, LAST_LOOK_S = 0.02, 0.5
"""Between two looks at the ledger. Each wait is twice the one before."""


class Tail:
    def __init__(
        self, replicas: "Replicas", store: Reader, live: Live, watch: Watcher | None = None
    ) -> None:
        self._replicas = replicas
        self._store = store
        self._live = live
        self._watch = watch or (lambda _: None)
        self._opened = False
        self._told: Output | None = None

    async def task(self, record: Record) -> None:
        """Tell the task as it stands, and then all that becomes of it. It never returns."""
        while True:
            record = await self.run(record)
            self._watch(record)
            self._opened, self._told = True, None
            for pause in _pauses():
                await asyncio.sleep(pause)
                (row,) = await self._store.runs(Query(task=record.facts["task"]), limit=1)
                if (row.id, row.updated, row.state) != (record.id, record.updated, record.state):
                    record = Record(await self._store.entries(row.id))
                    break

    async def run(self, record: Record) -> Record:
        """The run once it is no longer working, whichever replicas take it there."""
        pauses = _pauses()
        while record.state == WORKING:
            await self._listen(record)
            await asyncio.sleep(next(pauses))
            record = Record(await self._store.entries(record.id))
        return record

    async def _listen(self, record: Record) -> None:
        def hear(released: updates.Released) -> bool:
            self._hear(record, released)
            return True

        if run := self._live.runs.get(record.id):
            async with aclosing(updates.of_run(run)) as changes:
                async for released in changes:
                    hear(released)
        else:
            await self._replicas.listen(record, hear)
        if self._told is None:
            hear(_before(record, WORKING))

    def _hear(self, record: Record, released: updates.Released) -> None:
        if self._told is None:
            assert isinstance(released, Output)
            self._told = _before(record) if self._opened else released.copy()
            self._opened = True
            self._watch(Began(record, self._told.copy()))
        for change in updates.catching_up(self._told, released):
            self._told.apply(change)
            self._watch(change)


def _before(record: Record, state: str = "submitted") -> Output:
    """A run's output before it has any of its own."""
    return Output(state, artifacts=record.opening.get("earlier", {}).get("artifacts", [])).copy()


def _pauses() -> Iterator[float]:
    pause = FIRST_LOOK_S
    while True:
        yield pause
        pause = min(2 * pause, LAST_LOOK_S)
