"""Times a report over many runs: ten agents and a thousand principals, each run with a cost.

Each run is one short entry, since a report reads only the index.
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path

from dd_harness import Principal, Settings
from dd_harness.audit.report import Period, report
from dd_harness.base.clock import uuid7
from dd_harness.ledger.entries import Draft
from dd_harness.settings import open_store

AT_ONCE = 2000


def run(chance):
    who, name = Principal(f"user-{chance.randrange(1000)}", "Someone"), uuid7()
    tokens = {"input_tokens": chance.randrange(9000), "output_tokens": chance.randrange(900)}
    cost = {"currency": "EUR", "millionths": chance.randrange(9000), "rest": 5}
    facts = {"tenant": "t" * 32, "owner": who.id.zfill(32), "task": name, "context": name}
    facts |= {"agent": f"agent-{chance.randrange(10)}", "state": "completed", "answer": "given"}
    facts["tallies"] = [{"runs": 1, "metered_runs": 1, **tokens, **cost}]
    opening = {"principal": who.stored(), "request": {"input": {}}}
    return Draft("result", name, facts, {"run": opening})


async def measure(store, count):
    chance = random.Random(1)
    for done in range(0, count, AT_ONCE):
        some = (store.append(run(chance), expect=0) for _ in range(min(AT_ONCE, count - done)))
        await asyncio.gather(*some)
    for _ in range(3):
        began, cpu = time.perf_counter(), time.process_time()
        found = await report(store, None, Period(since="2020-01-01"))
        took = f"{time.perf_counter() - began:.2f} s, {time.process_time() - cpu:.2f} s of CPU"
        print(f"{found['total']['runs']:,} runs: {took}", flush=True)
    await store.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--database-url", help="an empty PostgreSQL database, in place of files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        where = {"runs": Path(folder), "keys_dir": Path(folder) / "keys"}
        opened = open_store(Settings(**where, database_url=options.database_url))
        asyncio.run(measure(opened, options.count))
