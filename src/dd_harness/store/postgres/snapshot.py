"""The database at one moment, as an audit reads it. Replicas write on meanwhile."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

import psycopg

from dd_harness.errors import HarnessError
from dd_harness.store.entries import Damaged, Entry, unseal
from dd_harness.store.findings import Fault, Report
from dd_harness.store.postgres import schema
from dd_harness.store.postgres.database import Connection, Database, streamed
from dd_harness.store.postgres.expected import Expected
from dd_harness.store.postgres.reading import HALF_MOVED, NO_LEDGER
from dd_harness.store.postgres.rows import derived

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
        if schema.has_table(connection, "dd_entries"):
            schema.check_current(connection)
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

    def entries(self, chain: str, report: Report) -> Iterator[Entry]:
        return (unseal(line) for _, line in self.lines(chain))

    def check_place(self, entry: Entry) -> None:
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
