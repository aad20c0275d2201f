"""Makes the look-up tables again from the entries."""

from collections.abc import Callable
from itertools import islice

from dd_harness.store.audit import audit
from dd_harness.store.entries import Damaged
from dd_harness.store.postgres.database import Database, streamed
from dd_harness.store.postgres.reading import entry_of, whole_ledger_in
from dd_harness.store.postgres.rows import as_json, derived
from dd_harness.store.postgres.snapshot import snapshot

AT_ONCE = 500

Show = Callable[[str, int, int | None], None]
"""Is told what is being done, how much of it is, and of how much."""


def derive_again(database: Database, show: Show) -> int:
    """In one transaction, so readers see the old tables until the new ones are whole."""
    with snapshot(database) as source:
        report = audit(source)
    if damage := [fault for fault in report.findings if fault.chain]:
        raise Damaged(f"the ledger does not verify: {damage[0]}", "restore a backup")
    with database.connect(timeout_s=0) as connection, connection.transaction():
        whole_ledger_in(connection)
        connection.execute("SELECT pg_advisory_xact_lock('dd_ledger'::regclass::oid::integer, 0)")
        connection.execute("UPDATE dd_ledger SET id = %s", [report.ledger])
        connection.execute(
            """DELETE FROM dd_runs; DELETE FROM dd_keys; DELETE FROM dd_tags;
            DELETE FROM dd_counters; SET LOCAL enable_seqscan = off;
            INSERT INTO dd_chains SELECT DISTINCT chain FROM dd_entries ON CONFLICT DO NOTHING"""
        )
        rows = streamed(
            connection, "SELECT chain, position, line FROM dd_entries ORDER BY position"
        )
        made = ((chain, at, as_json(derived(entry_of(line)))) for chain, at, line in rows)
        done = 0
        while some := list(islice(made, AT_ONCE)):
            connection.cursor().executemany("SELECT dd_derive(%s, %s::bigint, %s::jsonb)", some)
            show("indexing", done := done + len(some), report.entries)
    return done
