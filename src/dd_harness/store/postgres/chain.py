"""The chain that this process writes, and the one connection on which it does."""

import asyncio
import logging
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from psycopg.rows import TupleRow

from dd_harness.errors import Refused
from dd_harness.store.entries import Entry, Head
from dd_harness.store.postgres.database import STATEMENT_S, AsyncConnection, Database, is_ready
from dd_harness.store.postgres.rows import as_json, heads_as_json
from dd_sdk.documents import Json

SETTLE_S = 2.0
"""How long to try to learn what became of a batch whose connection was lost."""
BYTES_PER_S = 4 * 2**20
"""A batch gets one more second for each so many bytes."""
ERASURE_S = 60.0

_APPEND = "SELECT dd_append(%s, %s, %s, %s::integer[], %b, %s::jsonb)"

log = logging.getLogger(__name__)


class Sealed(NamedTuple):
    entry: Entry
    line: bytes
    terms: Json
    """What is derived from it, and the conditions that `dd_objection` checks."""


class Written(NamedTuple):
    lost: list[tuple[int, Any, str]]
    """The index, what and name of each entry that stood in the way. Then nothing was written."""
    kid: str | None = None


class Chain:
    """Held for as long as its connection lasts. The next connection may get another."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: AsyncConnection | None = None
        self._writer = ""
        self.name = ""
        self.head = Head()

    @property
    def held(self) -> bool:
        return self._connection is not None and is_ready(self._connection)

    async def claim(self) -> None:
        await self.release()
        if self.head.seq:
            held = "SELECT dd_holds(%s::jsonb)"
            last = heads_as_json({self.name: self.head})
            if await self._database.fetch(held, [last]) != [(True,)]:
                lost = "the database has lost entry %d of chain %s, which it had confirmed"
                log.error(lost, self.head.seq, self.name)
        self._connection, self._writer = await self._database.take(), os.urandom(16).hex()
        try:
            self.name, seq, digest = await self._call("SELECT * FROM dd_claim(%s)", [self._writer])
        except BaseException:
            await self.release()
            raise
        self.head = Head(seq, digest) if seq else Head()

    async def release(self) -> None:
        if self._connection:
            await self._connection.close()
            self._connection = None

    async def write(self, batch: Sequence[Sealed]) -> Written | None:
        """`None` says that nothing was written, and that the chain is no longer held."""
        lines = b"".join(one.line for one in batch)
        terms = as_json([{**one.terms, "size": len(one.line)} for one in batch])
        numbers = {zlib.crc32(name.encode()) >> 1 for one in batch for name in _touched(one.terms)}
        locks = f"{{{','.join(map(str, sorted(numbers)))}}}"
        values = [self.name, self._writer, self.head.hash, locks, lines, terms]
        slow = ERASURE_S if "blanks" in batch[0].terms else STATEMENT_S + len(lines) // BYTES_PER_S
        head = batch[-1].entry.head
        try:
            (answer,) = await self._call(_APPEND, values, slow)
        except Refused:
            await self.release()
            answer = {"lost": []} if await self._was_written(head) else None
        if answer is None:
            await self.release()
            return None
        if not answer["lost"]:
            self.head = head
        return Written(**answer)

    async def _call(self, statement: str, values: list[Any], slow: float = STATEMENT_S) -> TupleRow:
        assert self._connection is not None
        async with self._database.watched(self._connection, slow):
            cursor = await self._connection.execute(statement, values)
            return (await cursor.fetchall())[0]

    async def _was_written(self, head: Head) -> bool:
        values = [self._writer, heads_as_json({self.name: head})]
        until = time.monotonic() + SETTLE_S
        while True:
            with suppress(Refused):
                found = await self._database.fetch("SELECT dd_settle(%s, %s::jsonb)", values)
                return bool(found[0][0])
            if time.monotonic() >= until:
                log.error("chain %s may or may not reach entry %d", self.name, head.seq)
                detail = "the ledger's database went away in the middle of a write; try again later"
                raise Refused("ledger-unavailable", detail)
            await asyncio.sleep(0.1)


def _touched(terms: Json) -> Iterator[str]:
    """What no other batch may touch at the same time."""
    # Entries of no run share one name, so that their positions are in the order of their commits.
    yield terms.get("run", "")
    if "previous" in terms:
        yield terms["previous"]
    for names in ("keys", "counts", "room"):
        yield from terms.get(names, ())
