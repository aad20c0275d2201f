"""The JSONL store: its reader, its recovery at start-up, and one writer with group commit."""

import asyncio
import itertools
import logging
import os
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from dd_harness.base.clock import stamp, uuid7
from dd_harness.base.errors import ConfigError, HarnessError, Refused
from dd_harness.base.files import PRIVATE, private_directory, replacing
from dd_harness.base.jobs import Background, Grouped, Worker, afterwards
from dd_harness.base.room import Share, aside
from dd_harness.ledger import once, receipts, segments
from dd_harness.ledger.entries import (
    AnyEntry,
    BodyDamaged,
    Damaged,
    Draft,
    Entry,
    Head,
    Mac,
    blanked,
    check_link,
    seal,
    unseal,
)
from dd_harness.ledger.index import Index, is_damage
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.kinds import (
    CHAIN_START,
    ERASURE,
    KEY,
    UNANCHORED,
    ActorBody,
    ActorFacts,
    ErasureFacts,
    KeyFacts,
    erased_by,
)
from dd_harness.ledger.runs_directory import (
    TORN_DIR,
    check_not_retired,
    close_to_others,
    is_locked,
    remove,
    remove_crates,
    take_lock,
    torn_lines,
)
from dd_harness.ledger.segments import Location, Segments
from dd_harness.ledger.store import Conflict, Query, Row, Tally, check_indexable
from dd_sdk.documents import Json

CHAIN = "main"
LEDGER_DIR = "ledger"
INDEX_FILE = "index.sqlite"

SAVE_INDEX_EVERY_S = 0.5
"""How often a busy server saves the index for other processes."""
_LULL_S = 0.05
"""It saves as soon as nothing has been written for so long."""
_INDEXED_AT_ONCE = 5000

T = TypeVar("T")


def holds_ledger(directory: Path) -> bool:
    return any(file.stat().st_size for file in (directory / LEDGER_DIR / CHAIN).glob("*.jsonl"))


class JsonlReader:
    ledger_id: str
    _index: Index

    def __init__(self, directory: Path, keys: Keys) -> None:
        self.directory = directory
        self.keys = keys
        self._segments = Segments(directory / LEDGER_DIR / CHAIN)
        self._torn: Location | None = None
        self._open()

    def _open(self) -> None:
        """Use the stored index if it is current or a server makes it so; else work on a copy."""
        if next(self._segments.lines(), None) is None:
            remedy = "check DD_RUNS_DIR, or make a call first"
            raise HarnessError(f"there is no ledger in {self.directory}", remedy)
        with suppress(sqlite3.Error, Damaged):
            self._index = stored = Index.to_read(self.directory / INDEX_FILE)
            if self._describes_the_files(stored):
                if not self._becomes_current(stored):
                    with closing(stored):
                        self._use_scratch(stored)
                self._read_ledger_id()
                return
        self._use_scratch(None)
        self._read_ledger_id()

    async def entries(self, run: str, *, alone: bool = False) -> list[Entry]:
        return await once.whole(self._stored, run, alone)

    async def _stored(self, run: str, share: Share | None) -> list[AnyEntry]:
        """The lines are read together and on the loop, so that no erasure comes between."""
        locations = await self._ask(lambda index: index.of_run(run))
        size, waits = sum(at.length for at in locations), share and share.waits
        if share:
            await share.take(size)
        lines = list(map(self._line, locations))
        if share:
            await share.take_values(*lines)
        if share and share.waits != waits:  # meanwhile the run may have ended or been erased
            del lines
            return await self._stored(run, None)
        return await aside(size, list, map(self._read, locations, lines))

    async def scan(
        self, kind: str, *, after: int = 0, limit: int = 1000
    ) -> list[tuple[int, Entry]]:
        locations = await self._ask(lambda index: index.of_kind(kind, after, limit))
        return [(entry.seq, entry) for entry in map(self._read, locations)]

    async def runs(
        self,
        query: Query,
        *,
        limit: int = 50,
        after: Row | None = None,
        order: Literal["newest", "oldest", "updated"] = "newest",
    ) -> list[Row]:
        return await self._ask(lambda index: index.runs(query, limit, after, order))

    async def count(self, query: Query) -> int:
        return await self._ask(lambda index: index.count(query))

    async def tallies(self, query: Query) -> tuple[list[Tally], list[str]]:
        return await self._ask(lambda index: index.tallies(query))

    async def holder(self, key: str) -> AnyEntry | None:
        location = await self._ask(lambda index: index.holder(key))
        return location and await aside(location.length, self._read, location, self._line(location))

    async def counter(self, name: str) -> int:
        return await self._ask(lambda index: index.counter(name))

    async def public_keys(self) -> list[Json]:
        return await self._ask(lambda _: self._public_keys())

    async def close(self) -> None:
        self._index.close()

    async def _ask(self, question: Callable[[Index], T]) -> T:
        """Damage to the index may first show in any query."""
        try:
            return question(self._index)
        except sqlite3.DatabaseError:
            self._use_scratch(None)
            return question(self._index)

    def _use_scratch(self, like: Index | None) -> None:
        self._index = Index.scratch(like)
        self._catch_up()

    def _public_keys(self) -> list[Json]:
        found = map(self._read, self._index.of_kind(KEY, 0, -1))
        return [entry.facts["jwk"] for entry in KEY.among(found)]

    def _read_ledger_id(self) -> None:
        first = self._index.at(1)
        if first is None:
            raise Damaged(f"the ledger in {self.directory} has no first entry")
        self.ledger_id = self._read(first).facts["ledger"]

    def _read(self, location: Location, line: bytes | None = None) -> AnyEntry:
        line = line or self._line(location)
        try:
            return unseal(line)
        except Damaged as error:
            raise self._damaged(location, error) from None

    def _line(self, location: Location) -> bytes:
        try:
            return self._segments.read(location)
        except (Damaged, FileNotFoundError) as error:
            raise self._damaged(location, error) from None

    def _damaged(self, location: Location, error: Exception) -> Damaged:
        place = f"{self._segments.path(location.segment)}, byte {location.offset}"
        return Damaged(f"{place}: {error}", "run `dd-harness verify`, and restore from a backup")

    def _describes_the_files(self, index: Index) -> bool:
        head, location = index.head()
        try:
            return head.seq == 0 or self._read(location).head == head
        except Damaged:
            return False

    def _becomes_current(self, index: Index) -> bool:
        """Whether it has all that the files hold now, once a server has had time to save it."""
        wanted, until = self._segments.end(), time.monotonic() + 2 * SAVE_INDEX_EVERY_S
        while ((last := index.head()[1]).segment, last.end) < wanted:
            if time.monotonic() > until or not is_locked(self.directory):
                return False
            time.sleep(_LULL_S / 5)
        return True

    def _catch_up(self, *, save: bool = True) -> None:
        """Index what the files have and the index lacks."""
        self._index.forget()
        unindexed = self._unindexed()
        for first in unindexed:
            some = itertools.chain([first], itertools.islice(unindexed, _INDEXED_AT_ONCE))
            self._index.add(some, save=save)

    def _unindexed(self) -> Iterator[tuple[AnyEntry, Location]]:
        head, last = self._index.head()
        self._torn = None
        being_erased: set[int] = set()
        for location, line in self._segments.lines(last):
            if self._torn:
                raise self._damaged(self._torn, Damaged("the line is not a whole entry"))
            if not line.endswith(b"\n"):
                self._torn = location
                continue
            try:
                try:
                    entry = unseal(line)
                except BodyDamaged as error:
                    entry = error.entry
                    being_erased = being_erased or self._last_erased(location)
                    if entry.seq not in being_erased:
                        raise
                check_link(entry, CHAIN, head)
            except Damaged as error:
                raise self._damaged(location, error) from None
            head = entry.head
            yield entry, location

    def _last_erased(self, after: Location) -> set[int]:
        """What the last erasure names: the only bodies that a crash can have left half blank."""
        named: list[int] = []
        for _, line in self._segments.lines(after):
            if b'"kind":"erasure"' in line:
                with suppress(Damaged):
                    named = erased_by(unseal(line), CHAIN) or named
        return set(named)


class Append(NamedTuple):
    """The arguments of `Store.append`."""

    draft: Draft
    expect: int | None = None
    reserve: Mapping[str, int] | None = None


class Batch:
    """Follows the index's head, and keeps what its entries claim until the index knows of them."""

    def __init__(self, chain: str, index: Index, mac: Mac | None = None) -> None:
        self._mac = mac
        self._chain = chain
        self._index = index
        self.head, last = index.head()
        full = last.end >= segments.SEGMENT_BYTES
        self.segment, self.offset = (self.head.seq + 1, 0) if full else (last.segment, last.end)
        self.lines: list[bytes] = []
        self.size = 0
        self.placed: list[tuple[AnyEntry, Location]] = []
        self._standing: dict[str, tuple[int, bool]] = {}
        self._keys: set[str] = set()
        self._counts: Counter[str] = Counter()

    def add(
        self, draft: Draft, expect: int | None = None, reserve: Mapping[str, int] | None = None
    ) -> AnyEntry:
        """Place a draft, or raise and leave the batch as it was."""
        check_indexable(draft.facts)
        keys, counts = draft.facts.get("keys", ()), draft.facts.get("counts", {})
        for key in keys:
            if key in self._keys or self._index.holder(key):
                raise Conflict("key", key)
        for name, limit in (reserve or {}).items():
            if self._index.counter(name) + self._counts[name] + counts.get(name, 0) > limit:
                raise Conflict("counter", name)
        if (run := draft.run) is None:
            return self._place(draft)
        version, erased = self._standing.get(run) or self._index.standing(run)
        if expect not in (None, version):
            raise Conflict("version", run)
        entry = self._place(draft, (version, erased))
        self._standing[run] = version + 1, erased
        return entry

    def _place(self, draft: Draft, standing: tuple[int, bool] = (0, False)) -> AnyEntry:
        entry, line = sealed(draft, self._chain, self.head, standing, self._mac)
        self.placed.append((entry, Location(self.segment, self.offset + self.size, len(line))))
        self.lines.append(line)
        self.size += len(line)
        self.head = entry.head
        self._keys.update(draft.facts.get("keys", ()))
        if counts := draft.facts.get("counts"):
            self._counts.update(counts)
        return entry


def sealed(
    draft: Draft, chain: str, after: Head, standing: tuple[int, bool], mac: Mac | None
) -> tuple[AnyEntry, bytes]:
    """`standing` is the version of the draft's run so far, and whether that run is erased."""
    if draft.run is not None:
        version, erased = standing
        facts = {**draft.facts, "version": version + 1}
        draft = Draft(draft.kind, draft.run, facts, {} if erased else draft.body)
    return seal(draft, chain, after, stamp(), mac if "envelope" in draft.body else None)


log = logging.getLogger(__name__)


class LockedLedger(JsonlReader):
    """A reader that holds the lock, and so may mend. Everything here blocks."""

    def _open(self) -> None:
        with ExitStack() as on_failure:
            try:
                private_directory(self.directory)
                self._lock = on_failure.enter_context(take_lock(self.directory))
                close_to_others(self.directory)
                check_not_retired(self.directory)
                on_failure.callback(self._segments.close)
                on_failure.callback(self._close_index)
                # A killed writer's last lines may be unsynced, and are about to be signed for.
                self._segments.sync(self._segments.numbers()[-1:])
                try:
                    self._index = Index.to_write(self.directory / INDEX_FILE)
                    if not self._describes_the_files(self._index):
                        raise sqlite3.DatabaseError("it does not match the ledger")
                    self._start()
                except sqlite3.DatabaseError as error:
                    if not is_damage(error):
                        raise
                    self._rebuild_index(error)
                    self._start()
            except (OSError, sqlite3.Error) as error:
                cause = f"the ledger cannot be written ({error})"
                raise ConfigError(self.directory, None, cause, "check rights and space") from None
            on_failure.pop_all()

    def _start(self) -> None:
        self._catch_up()
        anchored = self._check_against_checkpoint()
        self._set_aside_torn_line()
        self._segments.sync(self._finish_erasure())
        self._introduce(anchored)
        self._read_ledger_id()
        self._signed = Head()
        self._write_checkpoint(self._head, self._sign_checkpoint())

    def _close_index(self) -> None:
        with suppress(AttributeError):  # none could be opened
            self._index.close()

    def _rebuild_index(self, why: BaseException) -> None:
        log.warning("the index is unusable (%s), and is rebuilt", why)
        self._close_index()
        for stale in self.directory.glob(f"{INDEX_FILE}*"):
            stale.unlink()
        self._index = Index.to_write(self.directory / INDEX_FILE)
        self._catch_up()

    def _check_against_checkpoint(self) -> bool:
        """Refuse a ledger that has lost entries: writing on would hide the loss."""
        path = self.directory / receipts.CHECKPOINT_FILE
        if not path.exists():
            return False
        remedy = "restore the ledger from a backup, or move this file away to accept the loss"
        token = path.read_text(errors="replace")
        try:
            for chain, signed in receipts.heads_named(token, receipts.CHECKPOINT).items():
                location = self._index.at(signed.seq) if chain == CHAIN else None
                if location is None or self._read(location).head != signed:
                    cause = f"names entry {signed.seq}, which the ledger no longer holds"
                    raise ConfigError(path, None, cause, remedy)
            receipts.claims_of(token, receipts.CHECKPOINT, self._public_keys())
        except receipts.BadSignature as error:
            raise ConfigError(path, None, f"does not fit the ledger: {error}", remedy) from None
        return True

    def _set_aside_torn_line(self) -> None:
        if self._torn:
            target = self.directory / TORN_DIR / f"{uuid7()}.torn"
            self._segments.set_aside(self._torn, target)
            log.warning("a torn last line, never answered, was set aside in %s", target)
            self._torn = None

    def _finish_erasure(self) -> set[int]:
        """Blank what the last erasure names, and give the segments to sync.

        No erasure is recorded before the one before it is finished, so no other can be open.
        """
        last = self._index.last_of_kind(ERASURE)
        erasure = ERASURE.of(self._read(last)) if last else None
        if erasure is None:
            return set()
        marks, touched = set(erasure.facts["runs"]), set()
        for location in filter(None, map(self._index.at, erased_by(erasure, CHAIN))):
            line = self._segments.read(location)
            try:
                blank = blanked(line)
            except Damaged as error:
                raise self._damaged(location, error) from None
            if blank != line:
                self._segments.overwrite(location, blank)
            touched.add(location.segment)
            marks.update(filter(None, map(unseal(blank).facts.get, ("task", "owner"))))
        if erasure.facts["runs"] or "by" in erasure.facts:  # else it only ends a sealed request
            remove_crates(self.directory, erasure.facts["runs"])
            self._remove_torn_lines(list(marks), erasure.at)
        return touched

    def _remove_torn_lines(self, marks: list[str], before: str) -> None:
        older = (line for line in torn_lines(self.directory) if (line.field("at") or "") < before)
        remove([one.path for one in older if one.could_be_anyones or any(map(one.names, marks))])

    def _introduce(self, anchored: bool) -> None:
        """Begin the chain if it is new, and publish the signing key if it is."""
        batch, published = Batch(CHAIN, self._index), self._public_keys()
        self.keys.settle_succession(published)
        self.keys.create_missing(new_ledger=batch.head.seq == 0)
        check = self.keys.pseudonym("check")
        if batch.head.seq == 0:
            batch.add(CHAIN_START.draft({"ledger": uuid7(), "pseudonyms": check}, {}))
        elif (first := self._index.at(1)) and self._read(first).facts.get(
            "pseudonyms", check
        ) != check:
            remedy = "set DD_KEYS_DIR to where this ledger's keys are"
            raise ConfigError(self.keys.directory, None, "holds another ledger's keys", remedy)
        elif not anchored:
            log.warning("the checkpoint is missing, so entries may have been lost unnoticed")
            batch.add(UNANCHORED.draft({}, {}))
        if self.keys.public_jwk not in published:
            if published:
                log.warning("the signing key is new, and no earlier key vouches for it")
            batch.add(KEY.draft({"jwk": self.keys.public_jwk}, {}))
        if batch.placed:
            self._segments.write(batch.segment, batch.offset, b"".join(batch.lines))
            self._index.add(batch.placed)
        self._head = batch.head

    def _sign_checkpoint(self) -> str:
        return receipts.checkpoint(self.keys, self.ledger_id, {CHAIN: self._head}, stamp())

    def _write_checkpoint(self, head: Head, token: str) -> None:
        try:
            with replacing(self.directory / receipts.CHECKPOINT_FILE, mode=PRIVATE) as file:
                file.write(f"{token}\n".encode())
        except OSError as error:
            log.error("the checkpoint cannot be written: %s", error)
        else:
            self._signed = head


BATCH_BYTES = 2**21
"""A batch takes no further entry once it is this large."""
CHECKPOINT_EVERY_S = 1.0
REBUILD_WAIT_S = 5.0
"""How long a read waits for the index to be rebuilt before it is refused."""
PROBE_EVERY_S = 0.5
PROBE_BYTES = 64 * 2**10


class JsonlStore(LockedLedger):
    """Checks and indexes on the event loop, where each takes microseconds; syncs in a thread.

    One batch is in flight at a time, so the index and the batch together are the whole truth.
    Its callers go on before it is indexed, and whoever needs the index sooner does that first.
    """

    def _open(self) -> None:
        self._turn = asyncio.Lock()
        self._background = Background()
        self._waiting = Grouped[Append, AnyEntry](self._commit, self._background)
        self._checkpointing: asyncio.Task[None] | None = None
        self._mending: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._probing: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._failed = False
        """A write failed, and none has succeeded since."""
        self._damage: BaseException | None = None
        """Why the index may not be used until it is rebuilt."""
        self._next_probe = 0.0
        self._written: list[tuple[AnyEntry, Location]] = []
        """Durable, and not yet in the index."""
        super()._open()
        self._writer = Worker("ledger")
        """Its own, so that no other work in a thread keeps a call from the disk."""

    async def append(
        self, draft: Draft, *, expect: int | None = None, reserve: Mapping[str, int] | None = None
    ) -> AnyEntry:
        self._check_open()
        return await self._waiting.ask(Append(draft, expect, reserve))

    async def erase(
        self, runs: Sequence[str], key_prefixes: Sequence[str], facts: ActorFacts, body: ActorBody
    ) -> AnyEntry:
        async def work() -> AnyEntry:
            async with self._writing():
                erases = {CHAIN: self._index.positions(runs, key_prefixes)}
                named: ErasureFacts = {**facts, "runs": list(runs), "erases": erases}
                entry = await self._write_one(ERASURE.draft(named, body))
                # Blanked on the loop, so that no read meets half a line.
                await asyncio.to_thread(self._segments.sync, self._finish_erasure())
                return entry

        return await self._to_its_end(work())

    async def rotate_key(self, facts: ActorFacts, body: ActorBody) -> Entry[KeyFacts, ActorBody]:
        async def work() -> AnyEntry:
            async with self._writing():
                jwk = await asyncio.to_thread(self.keys.make_successor)
                vouch = receipts.succession(self.keys, self.ledger_id, jwk)
                entry = await self._write_one(
                    KEY.draft({**facts, "jwk": jwk, "vouch": vouch}, body)
                )
                self.keys.settle_succession([jwk])
                return entry

        return KEY.among([await self._to_its_end(work())])[0]

    async def tallies(self, query: Query) -> tuple[list[Tally], list[str]]:
        """A million runs take most of a second, so a thread reads the saved index."""

        async def save() -> None:
            async with self._writing():
                self._index_written(save=True)

        def read() -> tuple[list[Tally], list[str]]:
            with closing(Index.to_read(self.directory / INDEX_FILE)) as index:
                return index.tallies(query)

        with suppress(Refused, sqlite3.Error):
            await self._to_its_end(save())
            return await asyncio.to_thread(read)
        return await super().tallies(query)  # the disk is full, or the index needs mending

    async def checkpoint(self) -> str:
        return self._sign_checkpoint()

    async def writable(self) -> bool:
        if self._closing.is_set():
            return False
        idle = self._probing is None or self._probing.done()
        if self._failed and idle and time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + PROBE_EVERY_S
            self._probing = self._background.spawn(self._probe())
            await asyncio.wait([self._probing], timeout=PROBE_EVERY_S)
        return not (self._failed or self._damage)

    async def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        await self._background.finish()
        self._write_checkpoint(self._head, self._sign_checkpoint())
        self._writer.close()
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
        return await self._background.to_its_end(work)

    async def _ask(self, question: Callable[[Index], T]) -> T:
        self._check_open()
        self._index_written()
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
            self._index.forget()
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
                self._index_written()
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

    async def _commit(self, waiting: list[Append]) -> list[AnyEntry | Exception]:
        outcomes: list[AnyEntry | Exception] = []
        while rest := waiting[len(outcomes) :]:
            try:
                outcomes += await self._commit_some(rest)
            except Exception as error:  # the batches before this one are durable, so they stand
                outcomes += [error] * len(rest)
        return outcomes

    async def _commit_some(self, waiting: list[Append]) -> list[AnyEntry | Exception]:
        async with self._writing():
            try:
                batch, outcomes = self._batch_of(waiting)
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
                await self._rebuild(error)
                batch, outcomes = self._batch_of(waiting)
            if batch.placed:
                await self._write(batch)
                afterwards(self._index_written)
                if self._saving is None or self._saving.done():
                    self._saving = self._background.spawn(self._save_soon())
        return outcomes

    def _batch_of(self, waiting: list[Append]) -> tuple[Batch, list[AnyEntry | Exception]]:
        batch = Batch(CHAIN, self._index, self.keys.mac)
        outcomes: list[AnyEntry | Exception] = []
        for one in waiting:
            if batch.size >= BATCH_BYTES:
                break
            try:
                outcomes.append(batch.add(*one))
            except (Conflict, TypeError, ValueError) as error:
                outcomes.append(error)
        return batch, outcomes

    async def _write_one(self, draft: Draft) -> AnyEntry:
        batch = Batch(CHAIN, self._index)
        entry = batch.add(draft)
        await self._write(batch)
        self._index_written(save=True)
        if self._damage:
            await self._rebuild(self._damage)
        return entry

    async def _write(self, batch: Batch) -> None:
        data = b"".join(batch.lines)
        await self._writer.do(lambda: self._segments.write(batch.segment, batch.offset, data))
        self._head, self._failed, self._written = batch.head, False, batch.placed

    def _index_written(self, *, save: bool = False) -> None:
        written, self._written = self._written, []
        # Adding to a damaged index could leave a gap that no start would notice.
        if self._damage or not (written or save):
            return
        try:
            self._index.add(written, save=save)
        except Exception as error:  # the entries are durable, so the next must not take their place
            self._note_failure(error)
            try:
                self._catch_up(save=False)
            except Exception:
                self._damage = error

    async def _save_soon(self) -> None:
        """Saving rewrites a page of each table and index, so calls share it, and none waits."""
        seen, until = None, time.monotonic() + SAVE_INDEX_EVERY_S
        while seen != self._head and time.monotonic() < until and not self._closing.is_set():
            seen = self._head
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _LULL_S)
        async with self._writing():
            self._index_written(save=True)

    async def _checkpoint_soon(self) -> None:
        while self._signed != self._head and not self._closing.is_set():
            try:
                await asyncio.wait_for(self._closing.wait(), CHECKPOINT_EVERY_S)
            except TimeoutError:
                await asyncio.to_thread(self._write_checkpoint, self._head, self._sign_checkpoint())
