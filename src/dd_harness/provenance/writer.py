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
GATHER_S = 0.05
"""Lets the reply leave first, and crates share one trip to a thread."""
CLOSING_GRACE_S = 10.0

_HELD_WHOLE = 64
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
        self._skipped = 0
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
            self._writing = self._background.spawn(self._write_all())

    async def close(self) -> None:
        await self._background.close(CLOSING_GRACE_S)

    async def _write_all(self) -> None:
        await asyncio.sleep(GATHER_S)
        while self._queue:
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
            if record and not await self._is_erased(record.id):
                content = zipped(View(self._store, record))
                built[record.id] = crate_path(self._runs_dir, record.id), content
                size += len(content)
            if len(self._queue) % _BUILT_PER_TURN == 0:
                await asyncio.sleep(0)
        return built

    async def _write(self, built: dict[str, tuple[Path, bytes]]) -> None:
        try:
            await asyncio.to_thread(_store_all, built.values())
        finally:
            # An erasure that came too early to find the crate shows here.
            for invocation_id, (path, _) in built.items():
                if await self._is_erased(invocation_id):
                    path.unlink(missing_ok=True)

    async def _is_erased(self, invocation_id: str) -> bool:
        return await self._store.count(Query(id=invocation_id, erased=True)) > 0


def _store_all(crates: Iterable[tuple[Path, bytes]]) -> None:
    """In place: an erasure would not find a temporary file that a crash had left."""
    folder = None
    for path, content in crates:
        if path.parent != folder:
            (folder := path.parent).mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb", buffering=0) as file:  # buffering costs two more system calls
                if file.write(content) < len(content):
                    raise OSError("the disk took only a part of it")
        except OSError:
            path.unlink(missing_ok=True)
            raise
