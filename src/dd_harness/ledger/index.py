"""The SQLite index of a JSONL ledger, and its queries. It can always be rebuilt from entries."""

import sqlite3
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from dd_harness.base.files import PRIVATE
from dd_harness.ledger.entries import AnyEntry, Head
from dd_harness.ledger.kinds import ERASURE
from dd_harness.ledger.segments import START, Location
from dd_harness.ledger.store import AMOUNTS, MERGED, SORTS, Query, Row, Tally, row_changes

_NARROW = ("id", "task", "parent", "context", "expired_by")
_BROAD = ("tag", "states", "owner", "status", "agent", "tenant")
"""Likely the most selective first. Either way, each has an index."""
_SAMPLE = 4000
_BY_UPDATE = frozenset({"owner", "latest", "agent", "states", "updated_since"})
"""What `runs_by_update` can answer alone: the queries of `ListTasks`."""
_TABLE_TO_WALK = {
    "tag": "tags CROSS JOIN runs USING (position)",
    # This index is not in order of position, so SQLite would rather read every run than sort.
    "expired_by": "runs INDEXED BY runs_by_expiry",
}
_CONDITIONS = {
    "tag": "EXISTS (SELECT 1 FROM tags WHERE tag = ? AND tags.position = runs.position)",
    "answer": "coalesce(answer, CASE status WHEN 'failed' THEN 'withheld' END) = ?",
    "id_part": "instr(id, ?) > 0",
    "since": "started >= ?",
    "until": "started < ?",
    "updated_since": "updated >= ?",
    "expired_by": "expires <= ?",
}
# A run is `in_order` unless the clock had been set back when it began.
_FIRST_SINCE = """position >= (
    SELECT position FROM runs WHERE in_order = 1 AND started >= ? ORDER BY started LIMIT 1)"""
_LAST_BEFORE = """position <= (SELECT max(position) FROM (
    SELECT * FROM (
        SELECT position FROM runs WHERE in_order = 1 AND started < ?
        ORDER BY started DESC, position DESC LIMIT 1)
    UNION ALL SELECT position FROM runs WHERE in_order = 0 AND started < ?))"""


def matching(db: sqlite3.Connection, query: Query, *, by_position: bool) -> tuple[str, list[Any]]:
    """The `FROM … WHERE …` of a query's runs, and its values."""
    if query.newest_per:
        among, bound = matching(db, replace(query, newest_per=None), by_position=False)
        newest = f"SELECT max(position) {among} GROUP BY {query.newest_per}"
        return f"FROM runs WHERE position IN ({newest})", bound
    given = {name: value for name, value in vars(query).items() if value is not None}
    lead = next((name for name in _NARROW if name in given), None)
    if lead is None and (broad := [name for name in _BROAD if name in given]):
        # SQLite has no statistics here, so count the first few matches of each.
        lead = min(broad, key=lambda name: _sample(db, name, given[name]) if broad[1:] else 0)
    covered = not by_position and "owner" in given and given.keys() <= _BY_UPDATE
    if covered and lead and _sample(db, lead, given[lead]) == _SAMPLE:  # too many to sort
        return _source(given, "owner", "runs INDEXED BY runs_by_update")
    source, values = _source(given, lead)
    if lead not in _NARROW:
        if query.since:
            source, values = f"{source} AND {_FIRST_SINCE}", [*values, query.since]
        if query.until:
            source, values = f"{source} AND {_LAST_BEFORE}", [*values, query.until, query.until]
    return source, values


def _sample(db: sqlite3.Connection, name: str, value: object) -> int:
    source, values = _source({name: value}, name)
    source = "FROM tags WHERE tag = ?" if name == "tag" else source
    count = f"SELECT count(*) FROM (SELECT 1 {source} LIMIT {_SAMPLE})"
    return int(db.execute(count, values).fetchone()[0])


def _source(given: dict[str, Any], lead: str | None, table: str = "") -> tuple[str, list[Any]]:
    conditions = ["TRUE"]
    values: list[Any] = []
    for name, value in given.items():
        if name == "states":
            condition = f"state IN ({', '.join('?' * len(value))})"
        else:
            condition = _CONDITIONS.get(name, f"{name} = ?")
        if name == "tag":
            conditions.append("tag = ?" if name == lead else condition)
        else:  # a `+` before a column keeps SQLite from using its index
            conditions.append(condition if name == lead else f"+{condition}")
        values.extend(value if name == "states" else [value])
    table = table or _TABLE_TO_WALK.get(lead or "", "runs")
    return f"FROM {table} WHERE {' AND '.join(conditions)}", values


VERSION = 5
"""Raise it whenever the tables change: an index of another version is rebuilt."""

_TABLES = f"""
BEGIN;
CREATE TABLE head (seq INTEGER, hash TEXT);
CREATE TABLE entries (seq INTEGER PRIMARY KEY, run TEXT, kind TEXT, segment, offset, length);
CREATE INDEX entries_by_run ON entries (run) WHERE run IS NOT NULL;
CREATE INDEX entries_by_kind ON entries (kind) WHERE run IS NULL;
CREATE TABLE runs (
    position INTEGER PRIMARY KEY, {", ".join(Row._fields[1:])}, last_in_conversation, in_order
);
CREATE UNIQUE INDEX runs_by_id ON runs (id);
CREATE INDEX runs_by_owner ON runs (owner);
CREATE INDEX runs_by_update ON runs (owner, updated, position, latest, agent, state);
CREATE INDEX runs_by_tenant ON runs (tenant);
CREATE INDEX runs_by_status ON runs (status) WHERE status IS NOT NULL;
CREATE INDEX runs_by_start ON runs (in_order, started);
CREATE INDEX runs_by_agent ON runs (agent);
CREATE INDEX runs_by_task ON runs (task);
CREATE INDEX runs_by_context ON runs (context);
CREATE INDEX runs_by_state ON runs (state);
CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX runs_by_expiry ON runs (expires) WHERE expires IS NOT NULL;
CREATE TABLE keys (key TEXT PRIMARY KEY, seq INTEGER) WITHOUT ROWID;
CREATE TABLE tags (tag TEXT, position INTEGER, PRIMARY KEY (tag, position)) WITHOUT ROWID;
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID;
CREATE INDEX runs_untallied ON runs (started) WHERE answer IS NULL;
CREATE TABLE tallies (
    {", ".join(Tally._fields)}, tenant, started, seq, number,
    PRIMARY KEY ({", ".join(SORTS)}, seq, number)
) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_ROW = ", ".join(Row._fields)
_BEGIN = f"""INSERT INTO runs (
    version, latest, erased, last_in_conversation,
    position, id, started, updated, in_order, {", ".join(MERGED)}
) VALUES (1, 1, 0, 1, ?, ?, ?, ?, ?{", ?" * len(MERGED)})"""
_SUPERSEDE = """UPDATE runs SET last_in_conversation = 0 WHERE position = (
    SELECT position FROM runs WHERE context = ? AND +owner = ? AND position < ?
    ORDER BY position DESC LIMIT 1)"""
_FOLLOWED = "UPDATE runs SET latest = 0, expires = NULL WHERE id = ?"
_COUNT = """INSERT INTO counters VALUES (?, ?)
    ON CONFLICT DO UPDATE SET value = value + excluded.value"""
_TALLY = f"INSERT INTO tallies VALUES (?{', ?' * (len(Tally._fields) + 3)})"
_TALLY_OF_RUN = f"""INSERT INTO tallies
    SELECT agent, owner{", ?" * (len(Tally._fields) - 2)}, tenant, started, ?, ?
    FROM runs WHERE id = ?"""
_SUMS = f"SELECT {', '.join(SORTS)}, sum({'), sum('.join(AMOUNTS)}) FROM tallies"
_REMEMBERED_COUNTERS = 4096
_ORDERS = {
    "newest": ("position DESC", "position < ?"),
    "oldest": ("position", "position > ?"),
    "updated": ("updated DESC, position DESC", "(updated, position) < (?, ?)"),
}


class Index:
    def __init__(self, connection: sqlite3.Connection, setup: str = "") -> None:
        self._db = connection
        self._counters: dict[str, int] = {}
        """Those lately read, since every call asks for one."""
        self._remembered = 0
        """How many. Only the one index that writes can know that they still hold."""
        self._head: tuple[Head, Location] | None = None
        """Likewise, since every batch asks for it."""
        try:
            if setup:
                self._db.executescript(setup)
            version = self._one("PRAGMA user_version")
            if version == 0:
                self._db.executescript(_TABLES)
            elif version != VERSION:
                raise sqlite3.DatabaseError(f"the index has version {version}")
        except sqlite3.Error:
            self._db.close()
            raise

    @classmethod
    def to_write(cls, path: Path) -> "Index":
        path.touch(PRIVATE)  # SQLite gives its other files the mode of this one
        connection = sqlite3.connect(path, check_same_thread=False)
        index = cls(connection, "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        index._remembered = _REMEMBERED_COUNTERS
        return index

    @classmethod
    def to_read(cls, path: Path) -> "Index":
        uri = f"{path.absolute().as_uri()}?mode=ro"
        return cls(sqlite3.connect(uri, uri=True, check_same_thread=False))

    @classmethod
    def scratch(cls, like: "Index | None" = None) -> "Index":
        """An index in a temporary file, for a reader that may not write the real one."""
        connection = sqlite3.connect("", check_same_thread=False)
        if like:
            like._db.backup(connection)
        return cls(connection)

    def close(self) -> None:
        self._db.close()

    def head(self) -> tuple[Head, Location]:
        if self._head:
            return self._head
        found = self._db.execute(
            "SELECT seq, hash, segment, offset, length FROM head JOIN entries USING (seq)"
        ).fetchone()
        return (Head(*found[:2]), Location(*found[2:])) if found else (Head(), START)

    def add(self, placed: Iterable[tuple[AnyEntry, Location]], *, save: bool = True) -> None:
        """Index entries, all or none. Unsaved, they are known here alone, until `forget`."""
        try:
            if not isinstance(placed, list):  # read from files, its bodies may not fit in memory
                placed = [(replace(entry, body=None), location) for entry, location in placed]
            if placed:
                self._add(placed)
            if save:
                self._db.commit()
        except BaseException:
            self.forget()
            raise

    def forget(self) -> None:
        self._counters.clear()
        self._head = None
        self._db.rollback()

    def _add(self, placed: list[tuple[AnyEntry, Location]]) -> None:
        """Each statement is run once, for all the entries that need it."""
        execute, many = self._db.execute, self._db.executemany
        rows = [(entry.seq, entry.run, entry.kind, *location) for entry, location in placed]
        many("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", rows)
        if first := [entry for entry, _ in placed if _begins_run(entry)]:
            self._begin(first)
        changes: list[tuple[str, tuple[object, ...]]] = []
        tags: list[tuple[str, str]] = []
        for entry, _ in placed:
            facts = entry.facts
            for key in facts.get("keys", ()):
                execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", (key, entry.seq))
            for name, amount in facts.get("counts", {}).items():
                self._counters.pop(name, None)
                execute(_COUNT, (name, amount))
            for number, given in enumerate(facts.get("tallies", ())):
                tally = tuple(map(given.get, Tally._fields, Tally()))
                if entry.run is None:
                    execute(_TALLY, (*tally, given["tenant"], given["started"], entry.seq, number))
                else:
                    execute(_TALLY_OF_RUN, (*tally[2:], entry.seq, number, entry.run))
            if entry.run is not None:
                if facts["version"] != 1:
                    changes.append(_change(entry))
                if "previous" in facts:
                    changes.append((_FOLLOWED, (facts["previous"],)))
                tags += [(tag, entry.run) for tag in facts.get("tags", ())]
            elif erasure := ERASURE.of(entry):
                runs = [(run,) for run in erasure.facts["runs"]]
                many("UPDATE runs SET erased = 1 WHERE id = ?", runs)
        for statement, alike in groupby(changes, itemgetter(0)):
            many(statement, map(itemgetter(1), alike))
        if tags:
            many("INSERT OR IGNORE INTO tags SELECT ?, position FROM runs WHERE id = ?", tags)
        execute("REPLACE INTO head (rowid, seq, hash) VALUES (1, ?, ?)", head := placed[-1][0].head)
        self._head = (head, placed[-1][1]) if self._remembered else None

    def _begin(self, entries: list[AnyEntry]) -> None:
        """Make the rows of runs from their first entries."""
        (newest,) = self._db.execute("SELECT max(started) FROM runs WHERE in_order = 1").fetchone()
        rows = []
        for entry in entries:
            newest = max(newest or "", entry.at)
            updated = entry.at if "state" in entry.facts else None
            merged = map(entry.facts.get, MERGED)
            rows.append((entry.seq, entry.run, entry.at, updated, entry.at == newest, *merged))
        self._db.executemany(_BEGIN, rows)
        talks = [(e.facts.get("context"), e.facts.get("owner"), e.seq) for e in entries]
        self._db.executemany(_SUPERSEDE, talks)

    def standing(self, run: str) -> tuple[int, bool]:
        """A run's version, and whether it is erased."""
        row = self._db.execute("SELECT version, erased FROM runs WHERE id = ?", (run,)).fetchone()
        return (row[0], bool(row[1])) if row else (0, False)

    def positions(self, runs: Iterable[str], key_prefixes: Iterable[str]) -> list[int]:
        """The `seq` of each entry that belongs to one of the runs or holds such a key."""
        found: set[tuple[int]] = set()
        for run in runs:
            found.update(self._db.execute("SELECT seq FROM entries WHERE run = ?", (run,)))
        for prefix in key_prefixes:
            between = prefix, prefix + chr(0x10FFFF)
            found.update(
                self._db.execute("SELECT seq FROM keys WHERE key BETWEEN ? AND ?", between)
            )
        return sorted(seq for (seq,) in found)

    def counter(self, name: str) -> int:
        if (value := self._counters.get(name)) is None:
            value = self._one("SELECT value FROM counters WHERE name = ?", name) or 0
            self._counters[name] = value
            if len(self._counters) > self._remembered:
                self._counters.clear()
        return value

    def at(self, seq: int) -> Location | None:
        return next(iter(self._locations("seq = ?", seq)), None)

    def holder(self, key: str) -> Location | None:
        return next(iter(self._locations("seq = (SELECT seq FROM keys WHERE key = ?)", key)), None)

    def of_run(self, run: str) -> list[Location]:
        return self._locations("run = ? ORDER BY seq", run)

    def of_kind(self, kind: str, after: int, limit: int) -> list[Location]:
        where = "run IS NULL AND kind = ? AND seq > ? ORDER BY seq LIMIT ?"
        return self._locations(where, kind, after, limit)

    def last_of_kind(self, kind: str) -> Location | None:
        where = "run IS NULL AND kind = ? ORDER BY seq DESC LIMIT 1"
        return next(iter(self._locations(where, kind)), None)

    def runs(self, query: Query, limit: int, after: Row | None, order: str) -> list[Row]:
        where, values = matching(self._db, query, by_position=order != "updated")
        ordering, beyond = _ORDERS[order]
        if after:
            where += f" AND {beyond}"
            values += [after.updated, after.position] if order == "updated" else [after.position]
        select = f"SELECT {_ROW} {where} ORDER BY {ordering} LIMIT ?"
        return [Row(*row) for row in self._db.execute(select, (*values, limit))]

    def count(self, query: Query) -> int:
        where, values = matching(self._db, query, by_position=False)
        return self._one(f"SELECT count(*) {where}", *values) or 0

    def tallies(self, query: Query) -> tuple[list[Tally], list[str]]:
        """The table is in the order of its groups, so one pass adds them up with no sorting."""
        given = {name: value for name, value in vars(query).items() if value is not None}
        source, values = _source(given, None)
        where = source.removeprefix("FROM runs ")
        untallied = f"SELECT id FROM runs INDEXED BY runs_untallied {where} AND answer IS NULL"
        self._db.execute("SAVEPOINT reading")
        try:
            sums = self._db.execute(f"{_SUMS} {where} GROUP BY {', '.join(SORTS)}", values)
            return [*map(Tally._make, sums)], [id for (id,) in self._db.execute(untallied, values)]
        finally:
            self._db.execute("RELEASE reading")

    def _locations(self, where: str, *values: object) -> list[Location]:
        select = f"SELECT segment, offset, length FROM entries WHERE {where}"
        return [Location(*row) for row in self._db.execute(select, values)]

    def _one(self, select: str, *values: object) -> int | None:
        row = self._db.execute(select, values).fetchone()
        return int(row[0]) if row else None


def _begins_run(entry: AnyEntry) -> bool:
    return entry.run is not None and entry.facts["version"] == 1


def _change(entry: AnyEntry) -> tuple[str, tuple[object, ...]]:
    """The statement that merges a later entry into its run's row, and its values."""
    row = row_changes(entry)
    return f"UPDATE runs SET {' = ?, '.join(row)} = ? WHERE id = ?", (*row.values(), entry.run)


def is_damage(error: BaseException) -> bool:
    """Whether an error says that the index is wrong, not that its disk is full or busy."""
    if isinstance(error, sqlite3.OperationalError):
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
        return code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_IOERR_SHORT_READ)
    return isinstance(error, sqlite3.DatabaseError)
