"""A live run's output, as one replica sends it to another."""

import asyncio
from collections.abc import AsyncGenerator

from dd_harness.agents.events import Chunk, Status
from dd_harness.agents.output import Output
from dd_harness.runs.run import Progress, Run, Update
from dd_sdk.documents import Json

Released = Output | Status | Chunk
"""All of a run's output so far, or one change to it."""

_KINDS: dict[str, type[Released]] = {
    kind.__name__: kind for kind in (Output, Status, Progress, Chunk)
}


async def of_run(run: Run) -> AsyncGenerator[Released, None]:
    """What the run has released so far, then each change, until its attempt ends."""
    changes = asyncio.Queue[Update | None]()
    ended = asyncio.create_task(run.ended.wait())
    ended.add_done_callback(lambda _: changes.put_nowait(None))
    run.watchers.append(changes.put_nowait)
    try:
        yield run.shown.copy()
        while change := await changes.get():
            if isinstance(change, Status | Chunk):
                yield change
    finally:
        run.watchers.remove(changes.put_nowait)
        ended.cancel()


def written(update: Released) -> Json:
    return {type(update).__name__: vars(update)}


def read(document: Json) -> Released:
    ((kind, fields),) = document.items()
    return _KINDS[kind](**fields)


def catching_up(told: Output, shown: Released) -> list[Status | Chunk]:
    """The changes that a watcher has yet to be told."""
    if not isinstance(shown, Output):
        return [shown]
    known = {message["messageId"] for message in told.messages}
    return [
        *(Status("working", m) for m in shown.history if m["messageId"] not in known),
        *(Chunk(artifact) for artifact in shown.artifacts if artifact not in told.artifacts),
        *(
            [Status(shown.state, shown.message, shown.metadata or None)]
            if (shown.state, shown.message) != (told.state, told.message)
            else []
        ),
    ]
