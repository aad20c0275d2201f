"""Reads a PostgreSQL ledger. Reading changes nothing, and needs no right to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from psycopg.rows import TupleRow

from dd_harness.background import Background
from dd_harness.errors import HarnessError
from dd_harness.store.entries import Damaged, Entry, unseal
from dd_harness.store.grouping import Grouped
from dd_harness.store.keys import Keys
from dd_harness.store.postgres import schema, vouching
from dd_harness.store.postgres.database import Connection, Database, Values
from dd_harness.store.postgres.rows import as_json, escaped, matching, row_of
from dd_harness.store.protocol import Query, Row
from dd_sdk.documents import Json

NO_LEDGER = "there is no ledger in the database", "check DD_DATABASE_URL, or make a call first"
HALF_MOVED = (
    "the database holds a ledger that is only half moved",
    "let `dd-harness store migrate` finish, or run it again",
)

_ORDERS = {
    "newest": ("position DESC", "position < %s"),
    "oldest": ("position", "position > %s"),
    "updated": ("updated DESC, position DESC", "(updated, position) < (%s, %s)"),
}
_LOOK_UP = """SELECT
    (SELECT value FROM dd_counters WHERE asked->>0 = 'counter' AND name = asked->>1),
    (SELECT line FROM dd_keys JOIN dd_entries USING (chain, seq)
        WHERE asked->>0 = 'holder' AND key = asked->>1)
    FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY AS listed (asked, number)
    ORDER BY number"""
_SCAN = """SELECT number, position, line
    FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY AS listed (asked, number), LATERAL (
        SELECT position, line FROM dd_entries
        WHERE run IS NULL AND kind = asked->>0 AND position > (asked->1)::bigint
        ORDER BY position LIMIT (asked->2)::bigint) found"""


class Ledger(NamedTuple):
    """The row of `dd_ledger`."""

    id: str
    kid: str
    checkpoint: str | None
    moving: bool


def ledger_in(connection: Connection) -> Ledger | None:
    if not schema.has_table(connection, "dd_ledger"):
        return None
    row = connection.execute("SELECT id, kid, checkpoint, moving FROM dd_ledger").fetchone()
    if row is None and connection.execute("SELECT FROM dd_entries LIMIT 1").rowcount:
        raise Damaged("the database has entries, and dd_ledger is empty", "restore a backup")
    return Ledger(*row) if row else None


def whole_ledger_in(connection: Connection) -> Ledger:
    ledger = ledger_in(connection)
    if ledger is None:
        raise HarnessError(*NO_LEDGER)
    if ledger.moving:
        raise HarnessError(*HALF_MOVED)
    schema.check_current(connection)
    return ledger


def entry_of(line: bytes) -> Entry:
    try:
        return unseal(line)
    except Damaged as error:
        remedy = "run `dd-harness verify`, and restore from a backup"
        raise Damaged(f"an entry in the database is damaged: {error}", remedy) from None


class PostgresReader:
    """Opening blocks. An auditor has no `keys_dir`, and can do what needs no key."""

    ledger_id: str

    def __init__(self, database: Database, keys_dir: Path | None = None) -> None:
        self.database = database
        self.keys = Keys(keys_dir)
        self._background = Background()
        self._look_ups = Grouped[tuple[str, str], TupleRow](self._look_up, self._background)
        # Apart from the look-ups, which a long scan would hold up.
        self._scans = Grouped[tuple[str, int, int], list[TupleRow]](self._scan, self._background)
        with database.connect() as connection:
            self._open(connection)

    def _open(self, connection: Connection) -> None:
        self.ledger_id = whole_ledger_in(connection).id

    async def entries(self, run: str) -> list[Entry]:
        select = "SELECT position, line FROM dd_entries WHERE run = %s"
        return [entry_of(line) for _, line in sorted(await self._fetch(select, [escaped(run)]))]

    async def scan(
        self, kind: str, *, after: int = 0, limit: int = 1000
    ) -> list[tuple[int, Entry]]:
        found = await self._scans.ask((escaped(kind), after, limit))
        entries = [(position, entry_of(line)) for position, line in found]
        if kind.startswith(vouching.GOVERNING):
            for _, entry in entries:
                vouching.check(self.keys, entry, as_asked=entry.kind == kind)
        return entries

    async def runs(
        self,
        query: Query,
        *,
        limit: int = 50,
        after: Row | None = None,
        order: Literal["newest", "oldest", "updated"] = "newest",
    ) -> list[Row]:
        where, values = matching(query)
        ordering, beyond = _ORDERS[order]
        if after:
            where += f" AND {beyond}"
            values += [after.updated, after.position] if order == "updated" else [after.position]
        select = f"SELECT {', '.join(Row._fields)} {where} ORDER BY {ordering} LIMIT {limit:d}"
        return [row_of(row) for row in await self._select(query, select, values)]

    async def count(self, query: Query) -> int:
        where, values = matching(query)
        return int((await self._select(query, f"SELECT count(*) {where}", values))[0][0])

    async def holder(self, key: str) -> Entry | None:
        _, line = await self._look_ups.ask(("holder", escaped(key)))
        entry = entry_of(line) if line is not None else None
        if entry and key.startswith(vouching.GOVERNING):
            vouching.check(self.keys, entry, as_asked=key in entry.facts.get("keys", ()))
        return entry

    async def counter(self, name: str) -> int:
        value, _ = await self._look_ups.ask(("counter", escaped(name)))
        return int(value or 0)

    async def public_keys(self) -> list[Json]:
        return [entry.facts["jwk"] for _, entry in await self.scan("key", limit=2**31)]

    async def close(self) -> None:
        await self._background.finish()
        await self.database.close()

    async def _select(self, query: Query, select: str, values: list[Any]) -> list[TupleRow]:
        """The best plan for a broad query depends on its values, so none is kept."""
        narrow = query.id or query.task or query.context or query.parent
        return await self._fetch(select, values, prepare=None if narrow else False)

    async def _fetch(
        self, select: str, values: Values = None, *, prepare: bool | None = None
    ) -> list[TupleRow]:
        return await self.database.fetch(select, values, prepare=prepare)

    async def _look_up(self, asked: list[tuple[str, str]]) -> Sequence[TupleRow]:
        distinct = list(dict.fromkeys(asked))
        found = dict(zip(distinct, await self._fetch(_LOOK_UP, [as_json(distinct)]), strict=True))
        return [found[one] for one in asked]

    async def _scan(self, asked: list[tuple[str, int, int]]) -> Sequence[list[TupleRow]]:
        found: dict[tuple[str, int, int], list[TupleRow]] = {one: [] for one in asked}
        distinct = list(found)
        for number, position, line in sorted(await self._fetch(_SCAN, [as_json(distinct)])):
            found[distinct[number - 1]].append((position, line))
        return [found[one] for one in asked]
