"""Follows a run that another replica holds: its states in the ledger, its output over HTTP."""

import asyncio
import hmac
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

from dd_harness.base import http
from dd_harness.conductor.run import Began, Live, Progress, Run, Update, Watcher
from dd_harness.domain.answer import Output, untold
from dd_harness.domain.events import Chunk, Status
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.record import WORKING, Record
from dd_harness.ledger.store import Query, Reader
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas, Roster


RUNS_PATH = "/replica/runs"
RELAYED = "dd-relayed"
"""The header of a request that one replica has passed to another, which passes it no further."""
FIRST_LOOK_S, LAST_LOOK_S = 0.02, 0.5
"""Between two looks at the ledger. Each wait is twice the one before."""

log = logging.getLogger(__name__)


class Unreachable(Exception):
    """The replica is dead, has no address or gave no whole answer."""


class Peers:
    def __init__(self, roster: "Roster", keys: Keys) -> None:
        self._roster = roster
        self._keys = keys
        self._client = http.Client(proxied=False)

    def pass_for(self, *what: str) -> str:
        """Only the holders of the ledger's keys can make it, and it is good for one thing."""
        return self._keys.pseudonym("replica", *what)

    def is_pass(self, given: str | None, *what: str) -> bool:
        return hmac.compare_digest((given or "").encode(), self.pass_for(*what).encode())

    def marked(self, token: str, issuer: str) -> str:
        """A grant's token with its replica's name, so that no stranger's request is passed on."""
        return f"{token}.{issuer}.{self.pass_for('grant', token, issuer)}"

    def issuer_of(self, marked: str) -> str | None:
        *named, mark = marked.split(".")
        return named[1] if len(named) == 2 and self.is_pass(mark, "grant", *named) else None

    @asynccontextmanager
    async def ask(
        self, name: str, method: str, target: str, headers: Mapping[str, str], body: bytes = b""
    ) -> AsyncIterator[http.Response]:
        """Waits for as long as the replica lives."""
        if not await self._roster.lives(name) or not (url := self._roster.others[name]):
            raise Unreachable
        sent = {**headers, RELAYED: "1"}
        try:
            async with (
                self._roster.while_alive(name),
                self._client.exchange(method, url + target, sent, body) as reply,
            ):
                yield reply
        except http.NETWORK_ERRORS as error:
            log.warning("replica %s at %s: %s", name, url, http.describe(error))
            raise Unreachable from None

    async def close(self) -> None:
        await self._client.aclose()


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
    return [
        *(Status("working", m, anew=True) for m in untold(shown.history, told.messages)),
        *(Chunk(artifact) for artifact in shown.artifacts if not told.holds(artifact)),
        *(
            [Status(shown.state, shown.message, shown.metadata or None)]
            if (shown.state, shown.message) != (told.state, told.message)
            else []
        ),
    ]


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
            query, told = Query(task=record.task_id), (record.id, record.updated, record.state)
            del record  # the task may wait for days
            for pause in _pauses():
                await asyncio.sleep(pause)
                (row,) = await self._store.runs(query, limit=1)
                if (row.id, row.updated, row.state) != told:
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
        def hear(released: Released) -> bool:
            self._hear(record, released)
            return True

        if run := self._live.runs.get(record.id):
            async with aclosing(of_run(run)) as changes:
                async for released in changes:
                    hear(released)
        else:
            await self._replicas.listen(record, hear)
        if self._told is None:
            hear(_before(record, WORKING))

    def _hear(self, record: Record, released: Released) -> None:
        if self._told is None:
            assert isinstance(released, Output)
            self._told = _before(record) if self._opened else released.copy()
            self._opened = True
            self._watch(Began(record, self._told.copy()))
        for change in catching_up(self._told, released):
            self._told.apply(change)
            self._watch(change)


def _before(record: Record, state: str = "submitted") -> Output:
    """A run's output before it has any of its own."""
    return Output(state, artifacts=record.earlier.get("artifacts", [])).copy()


def _pauses() -> Iterator[float]:
    pause = FIRST_LOOK_S
    while True:
        yield pause
        pause = min(2 * pause, LAST_LOOK_S)
