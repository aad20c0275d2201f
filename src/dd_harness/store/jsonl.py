"""The JSONL store: one locked writer, with group commit."""

import asyncio
import logging
import sqlite3
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from dd_harness.clock import stamp, uuid7
from dd_harness.errors import ConfigError, Refused
from dd_harness.files import replacing
from dd_harness.store import receipts
from dd_harness.store.entries import Damaged, Draft, Entry, Head, seal
from dd_harness.store.index import Index
from dd_harness.store.lock import take_lock
from dd_harness.store.protocol import Conflict
from dd_harness.store.reading import CHAIN, INDEX_FILE, JsonlReader
from dd_harness.store.segments import SEGMENT_BYTES, Location

CHECKPOINT_EVERY_S = 1.0

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Waiting:
    draft: Draft
    expect: int | None
    reserve: Mapping[str, int]
    done: asyncio.Future[Entry]


@dataclass
class _Batch:
    """Entries that share one sync, and what they claim before the index knows of them."""

    head: Head
    segment: int
    offset: int
    data: bytearray = field(default_factory=bytearray)
    placed: list[tuple[Entry, Location]] = field(default_factory=list)
    versions: dict[str, int] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, draft: Draft) -> Entry:
        entry, line = seal(draft, CHAIN, self.head, stamp())
        self.placed.append((entry, Location(self.segment, self.offset + len(self.data), len(line))))
        self.data += line
        self.head = entry.head
        if draft.run is not None:
            self.versions[draft.run] = draft.facts["version"]
        self.keys.update(draft.facts.get("keys", ()))
        self.counts.update(draft.facts.get("counts"))
        return entry


class JsonlStore(JsonlReader):
    """Checks and indexes on the event loop, where each takes microseconds; syncs in a thread.

    One batch is in flight at a time, so the index and the batch together are the whole truth.
    """

    def _open(self) -> None:
        self._waiting: list[_Waiting] = []
        self._committing: asyncio.Task[None] | None = None
        self._checkpointing: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._unsure = False
        with ExitStack() as on_failure:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                self._lock = on_failure.enter_context(take_lock(self.directory))
                on_failure.callback(self._segments.close)
                self._open_index()
                on_failure.callback(self._index.close)
                self._check_against_checkpoint()
                self._set_aside_torn_line()
                self._introduce()
            except (OSError, sqlite3.OperationalError) as error:
                cause = f"the ledger cannot be written ({error})"
                raise ConfigError(self.directory, None, cause, "check rights and space") from None
            on_failure.pop_all()

    async def append(
        self, draft: Draft, *, expect: int | None = None, reserve: Mapping[str, int] | None = None
    ) -> Entry:
        if self._closing.is_set():
            raise Refused("ledger-unavailable", "the ledger is closed")
        waiting = _Waiting(draft, expect, reserve or {}, asyncio.Future())
        self._waiting.append(waiting)
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit_all())
        return await waiting.done

    async def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        for task in (self._committing, self._checkpointing):
            if task and not task.done():
                await task
        self._write_checkpoint()
        self._segments.close()
        self._index.close()
        self._lock.close()

    async def _commit_all(self) -> None:
        while self._waiting:
            waiting, self._waiting = self._waiting, []
            outcomes: list[Entry | Exception]
            try:
                outcomes = await self._commit(waiting)
            except (OSError, sqlite3.Error, Damaged) as error:
                log.error("the ledger cannot be written: %s", error)
                self._unsure = True
                detail = "the ledger cannot be written, so no work is taken; try again later"
                outcomes = [Refused("ledger-unavailable", detail) for _ in waiting]
            for one, outcome in zip(waiting, outcomes, strict=True):
                if one.done.cancelled():
                    continue
                if isinstance(outcome, Entry):
                    one.done.set_result(outcome)
                else:
                    one.done.set_exception(outcome)
        if self._checkpointing is None or self._checkpointing.done():
            self._checkpointing = asyncio.create_task(self._checkpoint_soon())

    async def _commit(self, waiting: list[_Waiting]) -> list[Entry | Exception]:
        if self._unsure:  # a write failed, so ask the files where the chain ends
            self._catch_up()
            self._set_aside_torn_line()
            self._unsure = False
        batch = self._new_batch()
        outcomes: list[Entry | Exception] = []
        for one in waiting:
            try:
                outcomes.append(batch.add(self._admitted(one, batch)))
            except (Conflict, TypeError, ValueError) as error:
                outcomes.append(error)
        if batch.placed:
            data = bytes(batch.data)
            await asyncio.to_thread(self._segments.write, batch.segment, batch.offset, data)
            self._head = batch.head
            try:
                self._index.add(batch.placed)
            except sqlite3.Error as error:  # the entries are durable, so they stand
                log.error("the index cannot be written: %s", error)
                self._unsure = True
        return outcomes

    def _new_batch(self) -> _Batch:
        head, last = self._index.head()
        if last.end >= SEGMENT_BYTES:
            return _Batch(head, head.seq + 1, 0)
        return _Batch(head, last.segment, last.end)

    def _admitted(self, one: _Waiting, batch: _Batch) -> Draft:
        draft = one.draft
        for key in draft.facts.get("keys", ()):
            if key in batch.keys or self._index.holder(key):
                raise Conflict("key", key)
        for name, limit in one.reserve.items():
            wanted = draft.facts.get("counts", {}).get(name, 0)
            if self._index.counter(name) + batch.counts[name] + wanted > limit:
                raise Conflict("counter", name)
        if draft.run is None:
            return draft
        version = batch.versions.get(draft.run) or self._index.version(draft.run)
        if one.expect not in (None, version):
            raise Conflict("version", draft.run)
        return replace(draft, facts={**draft.facts, "version": version + 1})

    def _open_index(self) -> None:
        path = self.directory / INDEX_FILE
        try:
            self._index = Index.to_write(path)
            if self._describes_the_files(self._index):
                self._catch_up()
                return
            self._index.close()
            log.warning("the index does not match the ledger, and is rebuilt")
        except sqlite3.DatabaseError as error:
            log.warning("the index is unusable (%s), and is rebuilt", error)
        for stale in self.directory.glob(f"{INDEX_FILE}*"):
            stale.unlink()
        self._index = Index.to_write(path)
        self._catch_up()

    def _check_against_checkpoint(self) -> None:
        """Refuse a ledger that has lost entries: writing on would hide the loss."""
        path = self.directory / receipts.CHECKPOINT_FILE
        if not path.exists():
            return
        remedy = "restore the ledger from a backup, or move this file away to accept the loss"
        try:
            token = path.read_text(errors="replace")
            claims = receipts.claims_of(token, receipts.CHECKPOINT, self._public_keys())
        except receipts.BadSignature as error:
            raise ConfigError(path, None, f"does not fit the ledger: {error}", remedy) from None
        signed = Head(**claims["chains"][CHAIN])
        location = self._index.at(signed.seq)
        if location is None or self._read(location).head != signed:
            cause = f"names entry {signed.seq}, which the ledger no longer holds"
            raise ConfigError(path, None, cause, remedy)

    def _set_aside_torn_line(self) -> None:
        if self._torn:
            target = self.directory / "torn" / f"{uuid7()}.torn"
            self._segments.set_aside(self._torn, target)
            log.warning("a torn last line, never answered, was set aside in %s", target)
            self._torn = None

    def _introduce(self) -> None:
        """Begin the chain if it is new, and publish the signing key if it is."""
        batch = self._new_batch()
        self.keys.create_missing(new_ledger=batch.head.seq == 0)
        if batch.head.seq == 0:
            batch.add(Draft("chain", None, {"ledger": uuid7()}, {}))
        if self.keys.public_jwk not in self._public_keys():
            batch.add(Draft("key", None, {"jwk": self.keys.public_jwk}, {}))
        if batch.placed:
            self._segments.write(batch.segment, batch.offset, bytes(batch.data))
            self._index.add(batch.placed)
        self._head, self._signed = batch.head, Head()
        self._read_ledger_id()
        self._write_checkpoint()

    async def _checkpoint_soon(self) -> None:
        while self._signed != self._head and not self._closing.is_set():
            try:
                await asyncio.wait_for(self._closing.wait(), CHECKPOINT_EVERY_S)
            except TimeoutError:
                await asyncio.to_thread(self._write_checkpoint)

    def _write_checkpoint(self) -> None:
        head = self._head
        token = receipts.checkpoint(self.keys, self.ledger_id, {CHAIN: head}, stamp())
        try:
            with replacing(self.directory / receipts.CHECKPOINT_FILE) as file:
                file.write(f"{token}\n".encode())
        except OSError as error:
            log.error("the checkpoint cannot be written: %s", error)
        else:
            self._signed = head
