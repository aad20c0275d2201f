"""Reads a PostgreSQL ledger, and puts entries and queries in the form that its tables take.

Hashes cannot do that, since whoever writes the database can compute them. So an entry that becomes
configuration carries a MAC. Those that were written without one, in files or by an earlier version,
are listed once in the keys' directory.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hmac import compare_digest
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson
from psycopg.rows import TupleRow

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.jobs import Background, Grouped
from dd_harness.base.room import SMALL_BYTES, Share, aside
from dd_harness.ledger import once
from dd_harness.ledger.entries import AnyEntry, Damaged, Draft, Entry, Head, Mac, unseal
from dd_harness.ledger.feature_kinds import PUBLICATION
from dd_harness.ledger.keys import VOUCHED_FILE, Keys
from dd_harness.ledger.kinds import ERASURE, KEY
from dd_harness.ledger.postgres.database import (
    Connection,
    Database,
    Values,
    check_current,
    has_table,
)
from dd_harness.ledger.store import AMOUNTS, SORTS, Query, Row, Tally, row_changes
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

MAX_NAME_BYTES = 2000
"""Of a key, a tag, a counter's name or a field of a row. An index takes little more."""

_ESCAPE = re.compile(r"\\(.)")
_CONDITIONS = {
    "states": "state = ANY (%s)",
    "tag": "position IN (SELECT position FROM dd_tags WHERE tag = %s)",
    "answer": "coalesce(answer, CASE status WHEN 'failed' THEN 'withheld' END) = %s",
    "id_part": "strpos(id, %s) > 0",
    "since": "started >= %s",
    "until": "started < %s",
    "updated_since": "updated >= %s",
    "expired_by": "expires <= %s",
}
# `OFFSET 0` keeps it one probe of an index for each run, and not a join of the table with itself.
_SUPERSEDED = """EXISTS (SELECT FROM dd_runs later WHERE later.context = dd_runs.context
    AND later.position > dd_runs.position AND later.owner || '' = dd_runs.owner OFFSET 0)"""


def escaped(text: str) -> str:
    """PostgreSQL's text cannot hold NUL. A prefix stays a prefix."""
    if not text.isascii():  # a lone surrogate can be asked for, though it cannot be stored
        text = text.encode(errors="replace").decode()
    return text.replace("\\", "\\\\").replace("\0", "\\0")


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda found: "\0" if found[1] == "0" else found[1], text)


def row_of(fields: Sequence[Any]) -> Row:
    return Row._make(unescaped(f) if isinstance(f, str) and "\\" in f else f for f in fields)


def derived(entry: AnyEntry) -> Json:
    """What `dd_derive` makes of an entry."""
    facts = entry.facts
    made: Json = {"seq": entry.seq, "kind": _name(entry.kind)}
    if keys := facts.get("keys"):
        made["keys"] = list(map(_name, keys))
    if counts := facts.get("counts"):
        made["counts"] = {_name(name): amount for name, amount in counts.items()}
    if "tallies" in facts:
        made["tallies"] = [
            {name: _name(v) if isinstance(v, str) else v for name, v in tally.items()}
            for tally in facts["tallies"]
        ]
    if entry.run is not None:
        row = row_changes(entry) | ({"replica": facts["replica"]} if "replica" in facts else {})
        made["run"] = _name(entry.run)
        made["row"] = {name: _name(v) if isinstance(v, str) else v for name, v in row.items()}
        if tags := facts.get("tags"):
            made["tags"] = [_name(tag) for tag in tags]
        if previous := facts.get("previous"):
            made["previous"] = _name(previous)
    elif erasure := ERASURE.of(entry):
        made["erased_runs"] = [_name(run) for run in erasure.facts["runs"]]
    elif key := KEY.of(entry):
        made["kid"] = key.facts["jwk"]["kid"]
    return made


def as_json(value: object) -> str:
    return orjson.dumps(value).decode()


def heads_as_json(heads: Mapping[str, Head]) -> str:
    return as_json({escaped(chain): [at.seq, escaped(at.hash)] for chain, at in heads.items()})


def matching(query: Query) -> tuple[str, list[Any]]:
    """The `FROM … WHERE …` of a query's runs, and its values."""
    if query.newest_per:
        among, bound = matching(replace(query, newest_per=None))
        newest = f"SELECT max(position) {among} GROUP BY {query.newest_per}"
        return f"FROM dd_runs WHERE position IN ({newest})", bound
    conditions = ["true"]
    values: list[Any] = []
    for name, value in vars(query).items():
        if value is None:
            continue
        if name == "last_in_conversation":
            conditions.append(f"NOT {_SUPERSEDED}" if value else _SUPERSEDED)
        elif name == "states" and len(value) == 1:  # an index gives one state's runs in order
            conditions.append("state = %s")
            values.append(escaped(value[0]))
        else:
            conditions.append(_CONDITIONS.get(name, f"{name} = %s"))
            if name == "states":
                values.append([escaped(state) for state in value])
            else:
                values.append(escaped(value) if isinstance(value, str) else value)
    return f"FROM dd_runs WHERE {' AND '.join(conditions)}", values


def _name(text: str) -> str:
    text = escaped(text)
    if len(text) > MAX_NAME_BYTES // 4 and len(text.encode()) > MAX_NAME_BYTES:
        raise ValueError(f"a name among the facts is over the limit of {MAX_NAME_BYTES} bytes")
    return text


GOVERNING = ("release", "publication", "document", "exception")
"""How the kinds of such entries begin, and the keys that they hold."""


def needs_vouching(entry: Draft | AnyEntry) -> bool:
    return entry.run is None and (entry.kind == KEY or entry.kind.startswith(GOVERNING))


def mac_for(keys: Keys, draft: Draft) -> Mac:
    return partial(_mac, keys, draft.kind, draft.facts)


def vouch_for(keys: Keys, entries: Iterable[AnyEntry]) -> None:
    """List those that need it. Once there is a list, even an empty one, no start adds to it."""
    listed = set(keys.vouched() if keys.has(VOUCHED_FILE) else ())
    newest = 0, ""
    for entry in filter(needs_vouching, entries):
        listed.add(entry.hash)
        if publication := PUBLICATION.of(entry):
            newest = max(newest, (publication.facts["number"], entry.hash))
    if newest[0]:
        keys.note_publication(*newest)
    keys.list_vouched(listed)


def is_vouched(keys: Keys, entry: Entry[Mapping[str, object]]) -> bool:
    facts = dict(entry.facts)
    given = str(facts.pop("mac", ""))
    made = _mac(keys, entry.kind, facts, entry.run or "", entry.prev, entry.body_digest)
    return compare_digest(given.encode(), made.encode()) or entry.hash in keys.vouched()


def check(keys: Keys, entry: AnyEntry, *, as_asked: bool) -> None:
    """`as_asked` says that it has the kind or the key by which a look-up table gave it."""
    if not keys.has(VOUCHED_FILE):
        remedy = "restore it or, after an upgrade, start a server once"
        raise ConfigError(keys.directory / VOUCHED_FILE, None, "is missing", remedy)
    place = f"entry {entry.seq} of chain {entry.chain}"
    if not as_asked:
        raise Damaged(f"a look-up wrongly leads to {place}", "run `dd-harness store reindex`")
    if not is_vouched(keys, entry):
        remedy = "find out who else writes the database, and restore a backup"
        raise Damaged(f"the keys do not vouch for {place}", remedy)


def _mac(keys: Keys, kind: str, facts: Json, run: str, prev: str, body_digest: str) -> str:
    return keys.pseudonym("vouched", kind, content_hash(facts), run, prev, body_digest)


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
_LINES = """SELECT position, octet_length(line), CASE WHEN octet_length(line) <= %s THEN line END
    FROM dd_entries WHERE run = %s"""
_ANY_SIZE = 2**31 - 1
_SUMS = ", ".join(
    [f"coalesce({name}, '')" for name in SORTS]
    + [f"coalesce(sum({name}), 0)::bigint" for name in AMOUNTS]
)
_TALLIES_S = 60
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
    if not has_table(connection, "dd_ledger"):
        return None
    # In this order, since another replica may begin the ledger between the two statements.
    has_entries = connection.execute("SELECT FROM dd_entries LIMIT 1").rowcount
    row = connection.execute("SELECT id, kid, checkpoint, moving FROM dd_ledger").fetchone()
    if row is None and has_entries:
        raise Damaged("the database has entries, and dd_ledger is empty", "restore a backup")
    return Ledger(*row) if row else None


def whole_ledger_in(connection: Connection) -> Ledger:
    ledger = ledger_in(connection)
    if ledger is None:
        raise HarnessError(*NO_LEDGER)
    if ledger.moving:
        raise HarnessError(*HALF_MOVED)
    check_current(connection)
    return ledger


def entry_of(line: bytes) -> AnyEntry:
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

    async def entries(self, run: str, *, alone: bool = False) -> list[Entry]:
        return await once.whole(self._stored, run, alone)

    async def _stored(self, run: str, share: Share | None) -> list[AnyEntry]:
        found = await self._fetch(_LINES, [SMALL_BYTES if share else _ANY_SIZE, escaped(run)])
        waits = share and share.waits
        if share:
            await share.take(sum(size for _, size, _ in found))
        if any(line is None for _, _, line in found):
            found = await self._fetch(_LINES, [_ANY_SIZE, escaped(run)])
        lines = [line for _, _, line in sorted(found)]
        if share:
            await share.take_values(*lines)
        if share and share.waits != waits:  # meanwhile the run may have ended or been erased
            del found, lines
            return await self._stored(run, None)
        return await aside(sum(map(len, lines)), list, map(entry_of, lines))

    async def scan(
        self, kind: str, *, after: int = 0, limit: int = 1000
    ) -> list[tuple[int, Entry]]:
        found = await self._scans.ask((escaped(kind), after, limit))
        entries = [(position, entry_of(line)) for position, line in found]
        if kind.startswith(GOVERNING):
            for _, entry in entries:
                check(self.keys, entry, as_asked=entry.kind == kind)
        return list(entries)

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

    async def tallies(self, query: Query) -> tuple[list[Tally], list[str]]:
        source, values = matching(query)
        where = source.removeprefix("FROM dd_runs ")
        sums = f"SELECT {_SUMS} FROM dd_tallies {where} GROUP BY {', '.join(SORTS)}"
        async with self.database.connection(_TALLIES_S) as one, one.transaction():
            await one.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            await one.execute(f"SET LOCAL statement_timeout = '{_TALLIES_S}s'")
            found = await (await one.execute(sums, values, prepare=False)).fetchall()
            untallied = await one.execute(f"SELECT id {source} AND answer IS NULL", values)
            ids = [unescaped(id) async for (id,) in untallied]
        return [Tally(unescaped(agent), *rest) for agent, *rest in found], ids

    async def holder(self, key: str) -> AnyEntry | None:
        _, line = await self._look_ups.ask(("holder", escaped(key)))
        entry = await aside(len(line), entry_of, line) if line is not None else None
        if entry and key.startswith(GOVERNING):
            check(self.keys, entry, as_asked=key in entry.facts.get("keys", ()))
        return entry

    async def counter(self, name: str) -> int:
        value, _ = await self._look_ups.ask(("counter", escaped(name)))
        return int(value or 0)

    async def public_keys(self) -> list[Json]:
        return [entry.facts["jwk"] async for _, entry in KEY.scan(self)]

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
