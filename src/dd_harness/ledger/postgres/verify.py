"""The database at one moment, for verifying its entries and the look-up tables made from them."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby, zip_longest
from typing import Any

import orjson
import psycopg

from dd_harness.base.errors import HarnessError
from dd_harness.ledger.entries import AnyEntry, Damaged, unseal
from dd_harness.ledger.postgres.database import (
    Connection,
    Database,
    check_current,
    has_table,
    streamed,
)
from dd_harness.ledger.postgres.reader import HALF_MOVED, NO_LEDGER, derived
from dd_harness.ledger.store import Row, Tally
from dd_harness.ledger.verify import Fault, Report
from dd_sdk.documents import Json

_FIELDS = ("id", *(name for name in Row._fields if name != "id"), "replica")
_OF_RUN = ("started", "tenant", "agent", "owner")
_TALLY = (*_OF_RUN, *Tally._fields[2:])
_IN_ORDER = ", ".join(f"{number} NULLS FIRST" for number in range(1, len(_TALLY) + 2))
# On disk, since a ledger may be larger than memory. Both databases sort text by its bytes.
_SCRATCH = f"""
CREATE TABLE keys (key, chain, seq);
CREATE TABLE counts (name, amount);
CREATE TABLE tags (run, tag);
CREATE TABLE changes (run, position, row);
CREATE TABLE firsts (run PRIMARY KEY, started, tenant, agent, owner);
CREATE TABLE tallies (run, position, {", ".join(_TALLY)});
"""
_COMPARED = {
    "dd_keys": (
        "SELECT * FROM keys GROUP BY 1, 2, 3 ORDER BY key",
        "SELECT key, chain, seq FROM dd_keys ORDER BY key",
    ),
    "dd_counters": (
        "SELECT name, sum(amount) FROM counts GROUP BY name ORDER BY name",
        "SELECT name, value FROM dd_counters ORDER BY name",
    ),
    "dd_tallies": (
        f"""SELECT position, {", ".join(f"coalesce(firsts.{n}, tallies.{n})" for n in _OF_RUN)},
            {", ".join(_TALLY[len(_OF_RUN) :])}
        FROM tallies LEFT JOIN firsts USING (run) ORDER BY {_IN_ORDER}""",
        f"SELECT position, {', '.join(_TALLY)} FROM dd_tallies ORDER BY {_IN_ORDER}",
    ),
    "dd_tags": (
        "SELECT DISTINCT run, tag FROM tags ORDER BY run, tag",
        "SELECT coalesce(id, ''), tag FROM dd_tags LEFT JOIN dd_runs USING (position)"
        " ORDER BY 1, 2",
    ),
}


class Expected:
    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._scratch = scratch
        self._signer = 0, ""
        scratch.executescript(_SCRATCH)

    def add(self, chain: str, position: int, made: Json) -> None:
        """As `dd_derive` does, given the same."""
        insert = self._scratch.executemany
        if keys := made.get("keys"):
            insert("INSERT INTO keys VALUES (?, ?, ?)", [(k, chain, made["seq"]) for k in keys])
        if counts := made.get("counts"):
            insert("INSERT INTO counts VALUES (?, ?)", counts.items())
        if tags := made.get("tags"):
            insert("INSERT INTO tags VALUES (?, ?)", [(made["run"], tag) for tag in tags])
        if made.get("row", {}).get("version") == 1:
            first = made["run"], *map(made["row"].get, _OF_RUN)
            insert("INSERT OR IGNORE INTO firsts VALUES (?, ?, ?, ?, ?)", [first])
        if tallies := made.get("tallies"):
            each = [(made.get("run"), position, *map(one.get, _TALLY)) for one in tallies]
            insert(f"INSERT INTO tallies VALUES (?, ?{', ?' * len(_TALLY)})", each)
        changes: list[tuple[str, Json]] = [(made["run"], made["row"])] if "run" in made else []
        if "previous" in made:
            changes.append((made["previous"], {"latest": False, "expires": None}))
        changes += [(run, {"erased": True}) for run in made.get("erased_runs", ())]
        rows = [(run, position, orjson.dumps(row)) for run, row in changes]
        insert("INSERT INTO changes VALUES (?, ?, ?)", rows)
        if "kid" in made:
            self._signer = max(self._signer, (position, made["kid"]))

    def faults(self, connection: Connection, report: Report) -> Iterator[Fault]:
        """The first difference in each table."""
        pairs: dict[str, tuple[Iterable[Any], str]] = {
            "dd_ledger": ([(report.ledger, self._signer[1])], "SELECT id, kid FROM dd_ledger"),
            "dd_chains": (
                [(c,) for c in sorted(report.chains)],
                "SELECT chain FROM dd_heads ORDER BY 1",
            ),
            "dd_runs": (self._runs(), f"SELECT {', '.join(_FIELDS)} FROM dd_runs ORDER BY id"),
        }
        for table, (ours, theirs) in _COMPARED.items():
            pairs[table] = self._scratch.execute(ours), theirs
        for table, (expected, select) in pairs.items():
            for should, does in zip_longest(expected, streamed(connection, select)):
                if should != does:
                    name = min(row[0] for row in (should, does) if row)
                    cause = f"what it holds for {name!r} is not what the entries say"
                    yield Fault(f"{cause}; run `dd-harness store reindex`", file=table)
                    break

    def _runs(self) -> Iterator[tuple[Any, ...]]:
        changes = self._scratch.execute("SELECT * FROM changes ORDER BY run, position, rowid")
        for _, of_run in groupby(changes, key=lambda change: change[0]):
            row: Json = {}
            for _, position, change in of_run:
                fields = orjson.loads(change)
                if row or fields.get("version") == 1:
                    row = {"position": position, **row, **fields}
            if row:
                yield tuple(map(row.get, _FIELDS))


# One step along the index for each chain, where DISTINCT would read every entry's.
_CHAINS = """WITH RECURSIVE found (name) AS (
        SELECT min(chain) FROM dd_entries
        UNION ALL
        SELECT (SELECT min(chain) FROM dd_entries WHERE chain > name) FROM found WHERE name > '')
    SELECT name FROM found WHERE name IS NOT NULL"""


@contextmanager
def snapshot(database: Database) -> Iterator["Snapshot"]:
    with (
        database.connect(timeout_s=0) as connection,
        connection.transaction(),
        closing(sqlite3.connect("")) as scratch,
    ):
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        try:
            yield Snapshot(connection, Expected(scratch))
        except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn) as error:
            cause = f"the ledger's tables were changed ({error.diag.message_primary})"
            raise HarnessError(cause, "restore a backup") from None


class Snapshot:
    checkpoint_name = "the stored checkpoint"
    erases_at_once = True

    def __init__(self, connection: Connection, expected: Expected) -> None:
        self._connection = connection
        self._expected = expected
        self._checkpoint: str | None = None
        self._chains: set[str] = set()
        self._filed: tuple[int, str | None, str] = 0, None, ""
        """The `seq`, `run` and `kind` of the row last read."""
        self._position = self._position_before = 0
        if has_table(connection, "dd_entries"):
            check_current(connection)
            for token, moving in connection.execute("SELECT checkpoint, moving FROM dd_ledger"):
                self._checkpoint = token
                if moving:
                    raise HarnessError(*HALF_MOVED)
            self._chains = {name for (name,) in connection.execute(_CHAINS)}

    def absence(self) -> tuple[str, str] | None:
        return None if self._chains or self._checkpoint else NO_LEDGER

    def checkpoint(self) -> str | None:
        return self._checkpoint

    def chains(self) -> set[str]:
        return self._chains

    def is_written(self) -> bool:
        return bool(self._chains and self._connection.execute("SELECT FROM dd_writers").rowcount)

    def lines(self, chain: str) -> Iterator[tuple[int, bytes]]:
        """Each with its `seq`."""
        if chain not in self._chains:
            return
        self._position = 0
        select = (
            "SELECT position, seq, run, kind, line FROM dd_entries WHERE chain = %s ORDER BY seq"
        )
        for position, seq, run, kind, line in streamed(self._connection, select, [chain]):
            self._position_before, self._position = self._position, position
            self._filed = seq, run, kind
            yield seq, line

    def entries(self, chain: str, report: Report) -> Iterator[AnyEntry]:
        return (unseal(line) for _, line in self.lines(chain))

    def check_place(self, entry: AnyEntry) -> None:
        made = derived(entry)
        if self._filed != (entry.seq, made.get("run"), made["kind"]):
            raise Damaged("its row in dd_entries has another seq, run or kind than its line")
        if self._position <= self._position_before:
            raise Damaged("its row in dd_entries has a position before that of the last")
        self._expected.add(entry.chain, self._position, made)

    def place(self) -> tuple[None, None]:
        return None, None

    def other_faults(self, report: Report) -> Iterator[Fault]:
        if not report.broken:  # or what is missing would be found a second time
            yield from self._expected.faults(self._connection, report)
