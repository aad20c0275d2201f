"""Keeps one zip for each ended run, written off the reply path."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from dd_harness.background import Background
from dd_harness.errors import HarnessError
from dd_harness.files import PRIVATE, private_directory
from dd_harness.provenance.crate import zipped
from dd_harness.runs.record import Record
from dd_harness.runs.view import View
from dd_harness.store.directory import crate_path
from dd_harness.store.protocol import Query, Reader

if TYPE_CHECKING:
    from dd_harness.runs.run import Update  # it brings all that a live run needs

MAX_QUEUED = 10_000
BUILD_AFTER_S = 0.001
"""Lets the reply leave first."""
GATHER_S = 0.1
"""Lets crates share one trip to a thread."""
CLOSING_GRACE_S = 10.0

_HELD_WHOLE = 128
"""Beyond these a run is queued by its id, and read from the ledger when its turn comes."""
_MAX_BUILT_BYTES = 2**22
_BUILT_PER_TURN = 16
"""As many as a busy turn of the event loop may end, so that the queue keeps up."""
_NOT_STORED = "a crate was not stored, and is built when asked for: %s"
_locks = WeakKeyDictionary[Reader, asyncio.Lock]()

log = logging.getLogger(__name__)


def hold_crates(store: Reader) -> asyncio.Lock:
    """No crate is written while this is held, so none can come between an erasure's steps."""
    return _locks.setdefault(store, asyncio.Lock())


class _Built(NamedTuple):
    run: str
    first_seq: int
    path: Path
    content: bytes


class CrateWriter:
    """The ledger can give any crate again, so one that cannot be stored is logged and let go."""

    def __init__(self, store: Reader, runs_dir: Path, max_queued: int = MAX_QUEUED) -> None:
        self._store = store
        self._runs_dir = runs_dir
        self._max_queued = max_queued
        self._queue: deque[Record | str] = deque()
        self._built: list[_Built] = []
        self._skipped = self._built_bytes = 0
        self._building: asyncio.Task[None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._background = Background()

    def hear(self, task_id: str, update: "Update") -> None:
        if not isinstance(update, Record) or update.entries[-1].kind != "result":
            return
        if len(self._queue) >= self._max_queued:
            self._skipped += 1
            return
        self._queue.append(update if len(self._queue) < _HELD_WHOLE else update.id)
        if self._building is None or self._building.done():
            self._building = self._background.spawn(self._build_all())

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_GRACE_S):
                await self._background.finish()
        await self._background.close()

    async def _build_all(self) -> None:
        """At once, while a run's values are still in the processor's cache."""
        await asyncio.sleep(BUILD_AFTER_S)
        while self._queue:
            try:
                await self._build(self._queue.popleft())
            except (OSError, HarnessError) as error:
                log.warning(_NOT_STORED, error)
            if self._writing is None or self._writing.done():
                self._writing = self._background.spawn(self._write_all())
            while self._built_bytes >= _MAX_BUILT_BYTES and not self._writing.done():
                await asyncio.wait([self._writing], timeout=GATHER_S)
            if self._queue and len(self._queue) % _BUILT_PER_TURN == 0:
                await asyncio.sleep(0)
        if self._skipped:
            log.warning("%d crates were not stored, as the queue was full", self._skipped)
            self._skipped = 0

    async def _build(self, queued: Record | str) -> None:
        record = await Record.load(self._store, queued) if isinstance(queued, str) else queued
        if record and not record.erased:
            content = zipped(View(self._store, record))
            path = crate_path(self._runs_dir, record.id)
            self._built.append(_Built(record.id, record.entries[0].seq, path, content))
            self._built_bytes += len(content)

    async def _write_all(self) -> None:
        while self._built:
            if self._built_bytes < _MAX_BUILT_BYTES:
                await asyncio.sleep(GATHER_S)
            built, self._built, self._built_bytes = self._built, [], 0
            try:
                await self._write(built)
            except (OSError, HarnessError) as error:
                log.warning(_NOT_STORED, error)

    async def _write(self, built: list[_Built]) -> None:
        async with hold_crates(self._store):
            erased = await self._erased_among(built)
            await asyncio.to_thread(_store_all, (crate for crate in built if crate not in erased))

    async def _erased_among(self, built: list[_Built]) -> list[_Built]:
        """Erasures are rare, so runs are looked up only if one has come since they began."""
        since = min(crate.first_seq for crate in built)
        if not await self._store.scan("erasure", after=since, limit=1):
            return []
        return [c for c in built if await self._store.count(Query(id=c.run, erased=True))]


def _store_all(crates: Iterable[_Built]) -> None:
    """In place: an erasure would not find a temporary file that a crash had left."""
    for crate in crates:
        try:
            _store(crate.path, crate.content)
        except FileNotFoundError:
            private_directory(crate.path.parent)
            _store(crate.path, crate.content)


def _store(path: Path, content: bytes) -> None:
    """With half the system calls of `open`: each makes this thread and the loop trade the GIL."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, PRIVATE)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    except OSError:
        path.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)
