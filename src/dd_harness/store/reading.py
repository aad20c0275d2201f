"""Reads a JSONL ledger through its index. Reading needs no lock and changes nothing."""

import itertools
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, TypeVar

from dd_harness.errors import HarnessError
from dd_harness.store.entries import BodyDamaged, Damaged, Entry, check_link, unseal
from dd_harness.store.index import Index
from dd_harness.store.keys import Keys
from dd_harness.store.lock import is_locked
from dd_harness.store.protocol import Query, Row
from dd_harness.store.segments import Location, Segments
from dd_sdk.documents import Json

CHAIN = "main"
LEDGER_DIR = "ledger"
INDEX_FILE = "index.sqlite"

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
        """Use the stored index if it is current or a server keeps it so; else work on a copy."""
        if next(self._segments.lines(), None) is None:
            remedy = "check DD_RUNS_DIR, or make a call first"
            raise HarnessError(f"there is no ledger in {self.directory}", remedy)
        with suppress(sqlite3.Error, Damaged):
            self._index = stored = Index.to_read(self.directory / INDEX_FILE)
            if self._describes_the_files(stored):
                if self._is_behind(stored) and not is_locked(self.directory):
                    with closing(stored):
                        self._use_scratch(stored)
                self._read_ledger_id()
                return
        self._use_scratch(None)
        self._read_ledger_id()

    async def entries(self, run: str) -> list[Entry]:
        return [self._read(at) for at in await self._ask(lambda index: index.of_run(run))]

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

    async def holder(self, key: str) -> Entry | None:
        location = await self._ask(lambda index: index.holder(key))
        return self._read(location) if location else None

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
        return [self._read(at).facts["jwk"] for at in self._index.of_kind("key", 0, -1)]

    def _read_ledger_id(self) -> None:
        first = self._index.at(1)
        if first is None:
            raise Damaged(f"the ledger in {self.directory} has no first entry")
        self.ledger_id = self._read(first).facts["ledger"]

    def _read(self, location: Location) -> Entry:
        try:
            return unseal(self._segments.read(location))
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

    def _is_behind(self, index: Index) -> bool:
        return next(self._segments.lines(index.head()[1]), None) is not None

    def _catch_up(self, *, save: bool = True) -> None:
        """Index what the files have and the index lacks."""
        self._index.forget()
        unindexed = self._unindexed()
        for first in unindexed:
            some = itertools.chain([first], itertools.islice(unindexed, _INDEXED_AT_ONCE))
            self._index.add(some, save=save)

    def _unindexed(self) -> Iterator[tuple[Entry, Location]]:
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
                    named = unseal(line).erases(CHAIN) or named
        return set(named)
