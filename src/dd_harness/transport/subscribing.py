"""A task as it stands, and then each of its updates, with none missed or told twice."""

import asyncio
from collections.abc import AsyncGenerator

from dd_harness.conductor import Conductor
from dd_harness.replicas.tail import Tail
from dd_harness.runs.record import WORKING, Record
from dd_harness.runs.run import Began, Update
from dd_harness.store.protocol import Query


def updates_of(conductor: Conductor, record: Record) -> AsyncGenerator[Update, None]:
    """`record` is the task's newest run."""
    return _anywhere(conductor, record) if conductor.replicas else _here(conductor, record)


async def _here(conductor: Conductor, record: Record) -> AsyncGenerator[Update, None]:
    live, task_id, updates = conductor.live, record.facts["task"], asyncio.Queue[Update]()
    with live.watching(task_id, updates.put_nowait):
        # Again, now that no update can be missed.
        record = await Record.newest(conductor.store, Query(task=task_id)) or record
        if (run := live.runs.get(record.id)) and len(run.entries) > record.version:
            record = Record(run.entries)
        _drop_told(updates, record)
        yield run.began() if run and record.state == WORKING else record
        while True:
            yield await updates.get()


async def _anywhere(conductor: Conductor, record: Record) -> AsyncGenerator[Update, None]:
    assert conductor.replicas
    updates = asyncio.Queue[Update | None]()
    with conductor.live.watching(record.facts["task"], lambda _: None):  # it counts as one
        tail = Tail(conductor.replicas, conductor.store, conductor.live, updates.put_nowait)
        following = asyncio.create_task(tail.task(record))
        following.add_done_callback(lambda _: updates.put_nowait(None))
        try:
            while update := await updates.get():
                yield update
            await following
        finally:
            following.cancel()


def _drop_told(updates: asyncio.Queue[Update], told: Record) -> None:
    """Of the updates that came while the task was read, keep those that the reading lacks."""
    later = False
    for update in [updates.get_nowait() for _ in range(updates.qsize())]:
        record = update.record if isinstance(update, Began) else update
        if isinstance(record, Record):
            position = record.opening["turn"], record.version
            later = later or position > (told.opening["turn"], told.version)
        if later:
            updates.put_nowait(update)
