"""What the look-up tables should hold, worked out from the entries, and where they differ."""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby, zip_longest
from typing import Any

import orjson

from dd_harness.store.findings import Fault, Report
from dd_harness.store.postgres.database import Connection, streamed
from dd_harness.store.protocol import Row
from dd_sdk.documents import Json

_FIELDS = ("id", *(name for name in Row._fields if name != "id"), "replica")
# On disk, since a ledger may be larger than memory. Both databases sort text by its bytes.
_SCRATCH = """
CREATE TABLE keys (key, chain, seq);
CREATE TABLE counts (name, amount);
CREATE TABLE tags (run, tag);
CREATE TABLE changes (run, position, row);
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
