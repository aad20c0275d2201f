"""Replays the ledgers that tests leave behind."""

from collections import Counter
from contextlib import aclosing, suppress

from dd_harness.audit.replay import Replayer
from dd_harness.base.errors import HarnessError
from dd_harness.ledger import listing
from dd_harness.ledger.entries import Damaged
from dd_harness.ledger.jsonl import JsonlReader
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query
from dd_harness.workflows import replay

ALIKE = 25
"""Runs of one agent with one ending that are replayed in a ledger. Load tests make thousands."""


async def false_alarms(folders):
    alarms = []
    for runs in sorted(c.parents[1] for folder in folders for c in folder.glob("**/ledger/main")):
        with suppress(HarnessError, Damaged):  # tests damage, empty and retire ledgers on purpose
            async with aclosing(_differences(runs)) as found:
                async for difference in found:
                    alarms.append(f"{runs}: {difference}")
    return alarms


async def _differences(runs):
    store, seen = JsonlReader(runs, Keys(runs / "keys")), Counter()
    try:
        replayer = Replayer(store, (), runs)
        async for row in listing.rows(store, Query()):
            seen[kind := (row.agent, row.state, row.status, row.problem)] += 1
            if seen[kind] > ALIKE:
                continue
            record = Record(await store.entries(row.id))
            if not {"agent", "state"} <= record.facts.keys() or not _was_governed(record):
                continue
            differences = (await replayer.replay(record)).differences
            with suppress(HarnessError):  # it is no workflow's run, or did not get to its end
                differences += (await replay.replay(store, record)).differences
            if differences:
                yield f"{row.agent} {row.id}: {'; '.join(differences)}"
    finally:
        await store.close()


def _was_governed(record):
    """Tests of the store write entries of their own making."""
    return "policy_digest" in record.opening
