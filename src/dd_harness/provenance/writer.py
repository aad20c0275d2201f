"""Keeps one zip for each ended run, written off the reply path."""

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from dd_harness.background import Background
from dd_harness.errors import HarnessError
from dd_harness.provenance.crate import zipped
from dd_harness.runs.record import Record
from dd_harness.runs.run import Update
from dd_harness.runs.view import View
from dd_harness.store.protocol import Query, Reader

MAX_QUEUED = 10_000
GATHER_S = 0.1
"""Lets the reply leave first, and crates share one trip to a thread."""
CLOSING_GRACE_S = 10.0

_HELD_WHOLE = 128
"""Beyond these a run is queued by its id, and read from the ledger when its turn comes."""
_BATCH_BYTES = 2**19
_BUILT_PER_TURN = 16
"""As many as a busy turn of the event loop may end, so that the queue keeps up."""
_UUID7 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7")

log = logging.getLogger(__name__)


def crate_path(runs_dir: Path, invocation_id: str) -> Path:
    """Filed under the day and minute (UTC) in the run's id, so that no folder grows large."""
    timed = _UUID7.match(invocation_id)
    began = time.gmtime(int(timed[1] + timed[2], 16) // 1000 if timed else 0)
    folder = time.strftime("crates/%Y-%m-%d/%H%M", began)
    return runs_dir / f"{folder}/{quote(invocation_id, safe='')}.zip"


class CrateWriter:
    """The ledger can give any crate again, so one that cannot be stored is logged and let go."""

    def __init__(self, store: Reader, runs_dir: Path, max_queued: int = MAX_QUEUED) -> None:
        self._store = store
        self._runs_dir = runs_dir
        self._max_queued = max_queued
        self._queue: deque[Record | str] = deque()
        self._skipped = self._since = 0
        self._writing: asyncio.Task[None] | None = None
        self._background = Background()

    def hear(self, task_id: str, update: Update) -> None:
        if not isinstance(update, Record) or update.entries[-1].kind != "result":
            return
        if len(self._queue) >= self._max_queued:
            self._skipped += 1
            return
        self._queue.append(update if len(self._queue) < _HELD_WHOLE else update.id)
        if self._writing is None or self._writing.done():
            self._since = update.entries[0].seq
            self._writing = self._background.spawn(self._write_all())

    async def close(self) -> None:
        await self._background.close(CLOSING_GRACE_S)

    async def _write_all(self) -> None:
        while self._queue:
            if len(self._queue) < _BUILT_PER_TURN * 2:
                await asyncio.sleep(GATHER_S)
            try:
                await self._write(await self._build_some())
            except (OSError, HarnessError) as error:
                log.warning("a crate was not stored, and is built when asked for: %s", error)
            if self._skipped:
                log.warning("%d crates were not stored, as the queue was full", self._skipped)
                self._skipped = 0

    async def _build_some(self) -> dict[str, tuple[Path, bytes]]:
        built: dict[str, tuple[Path, bytes]] = {}
        size = 0
        while self._queue and size < _BATCH_BYTES:
            queued = self._queue.popleft()
            record = await Record.load(self._store, queued) if isinstance(queued, str) else queued
            if record and not record.erased:
                content = zipped(View(self._store, record))
                built[record.id] = crate_path(self._runs_dir, record.id), content
                size += len(content)
            if len(self._queue) % _BUILT_PER_TURN == 0:
                await asyncio.sleep(0)
        for invocation_id in await self._erased_among(built):
            del built[invocation_id]
        return built

    async def _write(self, built: dict[str, tuple[Path, bytes]]) -> None:
        try:
            await asyncio.to_thread(_store_all, built.values())
        finally:
            # An erasure that came too early to find the crate shows here.
            for invocation_id in await self._erased_among(built):
                built[invocation_id][0].unlink(missing_ok=True)

    async def _erased_among(self, runs: Iterable[str]) -> list[str]:
        """Erasures are rare, so runs are looked up only if one has come since writing began."""
        if not await self._store.scan("erasure", after=self._since, limit=1):
            return []
        return [run for run in runs if await self._store.count(Query(id=run, erased=True))]


def _store_all(crates: Iterable[tuple[Path, bytes]]) -> None:
    """In place: an erasure would not find a temporary file that a crash had left."""
    folder = None
    for path, content in crates:
        if path.parent != folder:
            (folder := path.parent).mkdir(parents=True, exist_ok=True)
        try:
            path.write_bytes(content)
        except OSError:
            path.unlink(missing_ok=True)
            raise
