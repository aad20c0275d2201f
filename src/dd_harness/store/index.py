"""SQLite tables derived from entries' facts. They hold no bodies and can always be rebuilt."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path

from dd_harness.store.entries import Entry, Head
from dd_harness.store.planning import matching
from dd_harness.store.protocol import Query, Row
from dd_harness.store.segments import START, Location

VERSION = 3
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
PRAGMA user_version = {VERSION};
COMMIT;
"""
MERGED = Row._fields[Row._fields.index("tenant") : Row._fields.index("erased")]
_ROW = ", ".join(Row._fields)
_SUPERSEDE = """UPDATE runs SET last_in_conversation = 0 WHERE position = (
    SELECT position FROM runs WHERE context = ? AND +owner = ? ORDER BY position DESC LIMIT 1)"""
_ORDERS = {
    "newest": ("position DESC", "position < ?"),
    "oldest": ("position", "position > ?"),
    "updated": ("updated DESC, position DESC", "(updated, position) < (?, ?)"),
}


class Index:
    def __init__(self, connection: sqlite3.Connection, setup: str = "") -> None:
        self._db = connection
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
        connection = sqlite3.connect(path, check_same_thread=False)
        return cls(connection, "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")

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
        found = self._db.execute(
            "SELECT seq, hash, segment, offset, length FROM head JOIN entries USING (seq)"
        ).fetchone()
        return (Head(*found[:2]), Location(*found[2:])) if found else (Head(), START)

    def add(self, placed: Iterable[tuple[Entry, Location]], *, save: bool = True) -> None:
        """Index entries, all or none. Unsaved, they are known here alone, until `forget`."""
        entry = None
        try:
            for entry, location in placed:
                self._add(entry, location)
            if entry:
                self._db.execute(
                    "REPLACE INTO head (rowid, seq, hash) VALUES (1, ?, ?)", entry.head
                )
            if save:
                self._db.commit()
        except BaseException:
            self.forget()
            raise

    def forget(self) -> None:
        self._db.rollback()

    def _add(self, entry: Entry, location: Location) -> None:
        execute, facts = self._db.execute, entry.facts
        values = (entry.seq, entry.run, entry.kind, *location)
        execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", values)
        for key in facts.get("keys", ()):
            execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", (key, entry.seq))
        for name, amount in facts.get("counts", {}).items():
            add = "ON CONFLICT DO UPDATE SET value = value + excluded.value"
            execute(f"INSERT INTO counters VALUES (?, ?) {add}", (name, amount))
        if entry.run is not None:
            self._merge(entry)
        elif entry.kind == "erasure":
            for run in facts["runs"]:
                execute("UPDATE runs SET erased = 1 WHERE id = ?", (run,))

    def _merge(self, entry: Entry) -> None:
        execute, facts = self._db.execute, entry.facts
        row = {name: facts[name] for name in MERGED if name in facts}
        row["version"] = facts["version"]
        if "state" in facts:
            row["updated"] = entry.at
        if facts["version"] == 1:
            row |= {"position": entry.seq, "id": entry.run, "started": entry.at}
            row |= {"latest": True, "erased": False, "last_in_conversation": True}
            newest = execute("SELECT max(started) FROM runs WHERE in_order = 1").fetchone()[0]
            row["in_order"] = entry.at >= (newest or "")
            execute(_SUPERSEDE, (facts.get("context"), facts.get("owner")))
            marks = ", ".join("?" * len(row))
            execute(f"INSERT INTO runs ({', '.join(row)}) VALUES ({marks})", (*row.values(),))
        else:
            changes = ", ".join(f"{name} = ?" for name in row)
            execute(f"UPDATE runs SET {changes} WHERE id = ?", (*row.values(), entry.run))
        if "previous" in facts:
            execute("UPDATE runs SET latest = 0, expires = NULL WHERE id = ?", (facts["previous"],))
        if tags := facts.get("tags"):
            insert = "INSERT OR IGNORE INTO tags SELECT ?, position FROM runs WHERE id = ?"
            self._db.executemany(insert, [(tag, entry.run) for tag in tags])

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
        return self._one("SELECT value FROM counters WHERE name = ?", name) or 0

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
        where, values = matching(self._db, query)
        ordering, beyond = _ORDERS[order]
        if after:
            where += f" AND {beyond}"
            values += [after.updated, after.position] if order == "updated" else [after.position]
        select = f"SELECT {_ROW} {where} ORDER BY {ordering} LIMIT ?"
        return [Row(*row) for row in self._db.execute(select, (*values, limit))]

    def count(self, query: Query) -> int:
        where, values = matching(self._db, query)
        return self._one(f"SELECT count(*) {where}", *values) or 0

    def _locations(self, where: str, *values: object) -> list[Location]:
        select = f"SELECT segment, offset, length FROM entries WHERE {where}"
        return [Location(*row) for row in self._db.execute(select, values)]

    def _one(self, select: str, *values: object) -> int | None:
        row = self._db.execute(select, values).fetchone()
        return int(row[0]) if row else None


def is_damage(error: BaseException) -> bool:
    """Whether an error says that the index is wrong, not that its disk is full or busy."""
    if isinstance(error, sqlite3.OperationalError):
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
        return code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_IOERR_SHORT_READ)
    return isinstance(error, sqlite3.DatabaseError)
