"""Fills a ledger with copies of a real run, through the store, faster than calls could."""

import asyncio

import orjson

from dd_harness.base.clock import uuid7
from dd_harness.ledger.entries import Draft
from dd_harness.ledger.jsonl import JsonlStore
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.store import Query

AT_ONCE = 500


def multiply(runs, total):
    asyncio.run(_multiply(JsonlStore(runs, Keys(runs / "keys")), total))


async def _multiply(store, total):
    (first,) = await store.runs(Query(), limit=1, order="oldest")
    entries = await store.entries(first.id)
    bodies = [orjson.dumps(entry.body) for entry in entries]

    async def copy():
        run = uuid7()
        own = {"task": run, "context": store.keys.pseudonym("context", run)}
        for entry, body in zip(entries, bodies, strict=True):
            facts = {name: own.get(name, fact) for name, fact in entry.facts.items()}
            if "keys" in facts:
                facts["keys"] = [key[:-32] + run.replace("-", "") for key in facts["keys"]]
            renamed = orjson.loads(body.replace(first.id.encode(), run.encode()))
            await store.append(Draft(entry.kind, run, facts, renamed))

    for done in range(await store.count(Query()), total, AT_ONCE):
        await asyncio.gather(*(copy() for _ in range(min(AT_ONCE, total - done))))
    await store.close()
