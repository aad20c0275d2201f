"""Reads a JSONL ledger through its index. Reading needs no lock and changes nothing."""

import itertools
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from dd_harness.errors import HarnessError
from dd_harness.store.entries import Damaged, Entry, check_link, unseal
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
        stored = None
        with suppress(sqlite3.Error):
            index = Index.to_read(self.directory / INDEX_FILE)
            stored = index if self._describes_the_files(index) else None
        if stored and (is_locked(self.directory) or not self._is_behind(stored)):
            self._index = stored
        else:
            self._index = Index.scratch(like=stored)
            self._catch_up()
        self._read_ledger_id()

    async def entries(self, run: str) -> list[Entry]:
        return [self._read(location) for location in self._index.of_run(run)]

    async def scan(
        self, kind: str, *, after: int = 0, limit: int = 1000
    ) -> list[tuple[int, Entry]]:
        entries = map(self._read, self._index.of_kind(kind, after, limit))
        return [(entry.seq, entry) for entry in entries]

    async def runs(
        self,
        query: Query,
        *,
        limit: int = 50,
        after: Row | None = None,
        order: Literal["newest", "oldest", "updated"] = "newest",
    ) -> list[Row]:
        return self._index.runs(query, limit, after, order)

    async def count(self, query: Query) -> int:
        return self._index.count(query)

    async def holder(self, key: str) -> Entry | None:
        location = self._index.holder(key)
        return self._read(location) if location else None

    async def counter(self, name: str) -> int:
        return self._index.counter(name)

    async def public_keys(self) -> list[Json]:
        return self._public_keys()

    async def close(self) -> None:
        self._index.close()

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

    def _catch_up(self) -> None:
        """Index what the files have and the index lacks."""
        unindexed = self._unindexed()
        for first in unindexed:
            self._index.add(itertools.chain([first], itertools.islice(unindexed, _INDEXED_AT_ONCE)))

    def _unindexed(self) -> Iterator[tuple[Entry, Location]]:
        head, last = self._index.head()
        self._torn = None
        for location, line in self._segments.lines(last):
            if self._torn:
                raise self._damaged(self._torn, Damaged("the line is not a whole entry"))
            if not line.endswith(b"\n"):
                self._torn = location
                continue
            try:
                entry = unseal(line)
                check_link(entry, CHAIN, head)
            except Damaged as error:
                raise self._damaged(location, error) from None
            head = entry.head
            yield entry, location
