"""The JSONL store: one locked writer, with group commit."""

import asyncio
import logging
import os
import sqlite3
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any, TypeVar

from dd_harness.background import Background
from dd_harness.errors import Refused
from dd_harness.store import receipts
from dd_harness.store.batch import Append, Batch
from dd_harness.store.entries import Damaged, Draft, Entry
from dd_harness.store.grouping import Grouped
from dd_harness.store.index import Index, is_damage
from dd_harness.store.protocol import Conflict
from dd_harness.store.reading import CHAIN
from dd_harness.store.recovery import LockedLedger
from dd_sdk.documents import Json

CHECKPOINT_EVERY_S = 1.0
REBUILD_WAIT_S = 5.0
"""How long a read waits for the index to be rebuilt before it is refused."""
SAVE_INDEX_EVERY_S = 0.1
"""How often the index is saved for other processes, once `SAVES_IN_A_BURST` have been used up."""
SAVES_IN_A_BURST = 50
PROBE_EVERY_S = 0.5
PROBE_BYTES = 64 * 2**10

T = TypeVar("T")

log = logging.getLogger(__name__)


class JsonlStore(LockedLedger):
    """Checks and indexes on the event loop, where each takes microseconds; syncs in a thread.

    One batch is in flight at a time, so the index and the batch together are the whole truth.
    """

    def _open(self) -> None:
        self._turn = asyncio.Lock()
        self._background = Background()
        self._waiting = Grouped[Append, Entry](self._commit, self._background)
        self._checkpointing: asyncio.Task[None] | None = None
        self._mending: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._failed = False
        """A write failed, and none has succeeded since."""
        self._damage: BaseException | None = None
        """Why the index may not be used until it is rebuilt."""
        self._next_probe = self._saves_paid_at = 0.0
        super()._open()

    async def append(
        self, draft: Draft, *, expect: int | None = None, reserve: Mapping[str, int] | None = None
    ) -> Entry:
        self._check_open()
        return await self._waiting.ask(Append(draft, expect, reserve))

    async def erase(
        self, runs: Sequence[str], key_prefixes: Sequence[str], facts: Json, body: Json
    ) -> Entry:
        async def work() -> Entry:
            async with self._writing():
                erases = {CHAIN: self._index.positions(runs, key_prefixes)}
                named = {**facts, "runs": list(runs), "erases": erases}
                entry = await self._write_one(Draft("erasure", None, named, body))
                # Blanked on the loop, so that no read meets half a line.
                await asyncio.to_thread(self._segments.sync, self._finish_erasure())
                return entry

        return await self._to_its_end(work())

    async def rotate_key(self, facts: Json, body: Json) -> Entry:
        async def work() -> Entry:
            async with self._writing():
                jwk = await asyncio.to_thread(self.keys.make_successor)
                vouched = {"jwk": jwk, "vouch": receipts.succession(self.keys, self.ledger_id, jwk)}
                entry = await self._write_one(Draft("key", None, facts | vouched, body))
                self.keys.settle_succession([jwk])
                return entry

        return await self._to_its_end(work())

    async def checkpoint(self) -> str:
        return self._sign_checkpoint()

    async def writable(self) -> bool:
        if self._closing.is_set():
            return False
        if self._failed and not self._turn.locked() and time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + PROBE_EVERY_S
            await asyncio.wait([self._background.spawn(self._probe())], timeout=PROBE_EVERY_S)
        return not (self._failed or self._damage)

    async def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        await self._background.finish()
        self._write_checkpoint(self._head, self._sign_checkpoint())
        self._segments.close()
        self._index.close()
        self._lock.close()

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise Refused("ledger-unavailable", "the ledger is closed")

    async def _to_its_end(self, work: Coroutine[Any, Any, T]) -> T:
        """A caller that gives up must not end the turn while a thread still writes."""
        if self._closing.is_set():
            work.close()
        self._check_open()
        return await asyncio.shield(self._background.spawn(work))

    async def _ask(self, question: Callable[[Index], T]) -> T:
        self._check_open()
        if self._damage is None:
            try:
                return question(self._index)
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    self._index_again()
                    raise
                self._damage = error
        if self._mending is None or self._mending.done():
            self._mending = self._background.spawn(self._mend())
        await asyncio.wait([self._mending], timeout=REBUILD_WAIT_S)
        if self._damage:
            raise Refused("ledger-unavailable", "the index is being rebuilt; try again later")
        return question(self._index)

    def _index_again(self) -> None:
        """A read that meets a disk error makes SQLite drop what the index had not yet saved."""
        try:
            dropped = max(0, self._head.seq - self._index.head()[0].seq)
            self._index.add(islice(self._unindexed(), dropped), save=False)
        except (OSError, sqlite3.Error, Damaged) as error:
            self._damage = error

    async def _mend(self) -> None:
        async with self._writing():
            pass

    async def _probe(self) -> None:
        """Write as far into a nameless file as the next batch would into its segment."""

        def write(offset: int) -> None:
            with tempfile.TemporaryFile(dir=self.directory) as file:
                file.seek(offset)
                file.write(os.urandom(PROBE_BYTES))
                file.flush()
                os.fsync(file.fileno())

        async with self._writing():
            await asyncio.to_thread(write, Batch(CHAIN, self._index).offset)
            self._failed = False

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[None]:
        """The turn to write, with whatever an earlier failure left undone put right."""
        async with self._turn:
            try:
                if self._damage:
                    await self._rebuild(self._damage)
                if self._failed:
                    await self._recover()
                yield
            except (OSError, sqlite3.Error, Damaged) as error:
                self._note_failure(error)
                detail = "the ledger cannot be written, so no work is taken; try again later"
                raise Refused("ledger-unavailable", detail) from None
            finally:
                if self._checkpointing is None or self._checkpointing.done():
                    self._checkpointing = self._background.spawn(self._checkpoint_soon())

    def _note_failure(self, error: BaseException) -> None:
        if not self._failed:
            log.error("the ledger cannot be written: %s", error)
        self._failed = True
        if is_damage(error):
            self._damage = error

    async def _rebuild(self, why: BaseException) -> None:
        self._damage = why
        await asyncio.to_thread(self._rebuild_index, why)
        self._damage = None

    async def _recover(self) -> None:
        """Ask the files where the chain ends, and finish what was begun."""
        try:
            self._catch_up()
        except sqlite3.OperationalError:
            self._catch_up(save=False)  # on a full disk, what was answered can still be read
            raise
        self._head = self._index.head()[0]
        self._set_aside_torn_line()
        self.keys.settle_succession(self._public_keys())
        await asyncio.to_thread(self._segments.sync, self._finish_erasure())

    async def _commit(self, waiting: list[Append]) -> list[Entry | Exception]:
        async with self._writing():
            try:
                batch, outcomes = self._batch_of(waiting)
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
                await self._rebuild(error)
                batch, outcomes = self._batch_of(waiting)
            await self._write(batch)
        return outcomes

    def _batch_of(self, waiting: list[Append]) -> tuple[Batch, list[Entry | Exception]]:
        batch = Batch(CHAIN, self._index, self.keys.mac)
        outcomes: list[Entry | Exception] = []
        for one in waiting:
            try:
                outcomes.append(batch.add(*one))
            except (Conflict, TypeError, ValueError) as error:
                outcomes.append(error)
        return batch, outcomes

    async def _write_one(self, draft: Draft) -> Entry:
        batch = Batch(CHAIN, self._index)
        entry = batch.add(draft)
        await self._write(batch, save=True)
        if self._damage:
            await self._rebuild(self._damage)
        return entry

    async def _write(self, batch: Batch, *, save: bool = False) -> None:
        if batch.placed:
            data = bytes(batch.data)
            await asyncio.to_thread(self._segments.write, batch.segment, batch.offset, data)
            self._head, self._failed = batch.head, False
        if self._damage:  # adding to it could leave a gap that no start would notice
            return
        try:
            self._index.add(batch.placed, save=save or self._saves_now())
        except sqlite3.Error as error:  # the entries are durable, so they stand
            self._note_failure(error)
            try:
                self._catch_up(save=False)
            except sqlite3.Error:
                self._damage = error

    def _saves_now(self) -> bool:
        """Saving rewrites a page of each table and index, and SQLite syncs those on the event loop.

        So under steady traffic, and where another batch follows at once, batches share a save.
        """
        now = time.monotonic()
        paid_at = max(now, self._saves_paid_at) + SAVE_INDEX_EVERY_S
        if not self._waiting and paid_at - now <= SAVES_IN_A_BURST * SAVE_INDEX_EVERY_S:
            self._saves_paid_at = paid_at
            return True
        if self._saving is None or self._saving.done():
            self._saving = self._background.spawn(self._save_soon())
        return False

    async def _save_soon(self) -> None:
        await asyncio.sleep(SAVE_INDEX_EVERY_S)
        async with self._writing():
            self._saves_paid_at += SAVE_INDEX_EVERY_S
            await self._write(Batch(CHAIN, self._index), save=True)

    async def _checkpoint_soon(self) -> None:
        while self._signed != self._head and not self._closing.is_set():
            try:
                await asyncio.wait_for(self._closing.wait(), CHECKPOINT_EVERY_S)
            except TimeoutError:
                await asyncio.to_thread(self._write_checkpoint, self._head, self._sign_checkpoint())
