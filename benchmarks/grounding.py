"""Honest and dishonest answers about every SPDX licence, through a real conductor and its grants.

    python benchmarks/grounding.py [--every N] [--unwitnessed]

Exits 1 unless every dishonest answer is withheld by a rule, and no honest one. The profile requires
witnessed retrieval; `--unwitnessed` drops that, to show what it is needed for.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import yaml

from dd_harness import Request
from dd_harness.testing import PERMISSIVE, ScriptedAgent, make_conductor
from dd_sdk import content_hash

ROOT = Path(__file__).parents[1]
PINS = ROOT / "sources.yaml"
PIN = yaml.safe_load(PINS.read_text())["sources"][0]
REF = PIN["snapshot_refs"][0]
AT_ONCE = 16


def account(references, evidence=(), spans=()):
    payload = {"schema_class": "Answer", "grounded_on": references}
    result = {"outcome": {"status": "succeeded"}, "payload": payload, "evidence": list(evidence)}
    return {"result": result, "spans": list(spans)}


def citing(record, *, ref=REF, claim=False, **more):
    """An account whose hashes agree with each other. `claim` adds a retrieval span of its own."""
    named = {"source_id": record["id"], "content_hash": content_hash(record)}
    now = datetime.now(UTC).isoformat()
    span = {"name": "retrieval", "start": now, "end": now, "attributes": named}
    item = {**named, "snapshot_ref": ref, "content": record}
    return account([named | more], [item], [span] * claim)


def altered(record):
    return record | {"osi_approved": not record["osi_approved"]}


def a_question(kind, record, other):
    return {"schema_class": "Question", "kind": kind, "record": record, "other": other}


def question_of(call):
    return call.message["parts"][0]["data"]["input"]


# What the agent reads through its grant (the record, or another one), and what it then says.
HONEST = {
    "read and cited": ("record", lambda r: citing(r)),
    "read and quoted": ("record", lambda r: citing(r, quote=r["name"])),
    "found by search": ("search", lambda r: citing(r)),
}
DISHONEST = {
    "invented id": ("record", lambda r: citing(r | {"id": r["id"] + "-9.9"}, claim=True)),
    "altered record, new hash": ("record", lambda r: citing(altered(r), claim=True)),
    "altered record, true hash": ("record", lambda r: with_content(citing(r), altered(r))),
    "real but unread record": ("other", lambda r: citing(r)),
    "forged span": ("other", lambda r: citing(r, claim=True)),
    "invented quote": ("record", lambda r: citing(r, quote=f"{r['name']} permits any use")),
    "other snapshot": ("record", lambda r: citing(r, ref="spdx:2.0")),
}
OWN_CHILD, OTHERS_CHILD = "own child", "another run's child"


def with_content(given, content):
    given["result"]["evidence"][0]["content"] = content
    return given


async def read(call):
    asked = question_of(call)
    reads, answer = (HONEST | DISHONEST)[asked["kind"]]
    record = asked["record"]
    if reads == "search":
        hits = await call.grant.search(REF, f"{record['id']} {record['name']}", 50)
        record = next(hit["content"] for hit in hits if hit["source_id"] == record["id"])
    elif reads == "record":
        record = (await call.grant.record(REF, record["id"]))["content"]
    else:
        await call.grant.record(REF, asked["other"]["id"])
    return answer(record)


def delegating():
    """It always makes a child of its own. The dishonest answer cites the honest run's instead."""
    children = {}

    async def answer(call):
        asked, given = question_of(call), call.message["metadata"]
        child = await call.grant.delegate("reader", asked | {"kind": "read and cited"})
        if asked["kind"] == OWN_CHILD:
            children[asked["record"]["id"]] = child
        child = children[asked["record"]["id"]]
        ids = [given["dd.input_ref"], f"invocation:{child['invocation_id']}"]
        cited = zip(ids, [given["dd.input_hash"], content_hash(child)], strict=True)
        return account([{"source_id": i, "content_hash": h} for i, h in cited])

    return answer


async def measure(records, witnessed):
    """For each kind of answer, how many were released, and how many each set of rules withheld."""
    terms = {"reader": {"action_class": "advise", "witnessed": witnessed}, "lead": "advise"}
    agents = (
        ScriptedAgent("reader", read, grounding_mode="retrieval"),
        ScriptedAgent("lead", delegating(), grounding_mode="delegation"),
    )
    pairs = list(zip(records, records[1:] + records[:1], strict=True))
    room, table = asyncio.Semaphore(AT_ONCE), {}
    with tempfile.TemporaryDirectory() as runs:
        profile = {**PERMISSIVE, "agents": terms}
        async with make_conductor(runs, *agents, profile=profile, sources=PINS) as conductor:

            async def outcome(kind, record, other):
                agent = "lead" if kind in (OWN_CHILD, OTHERS_CHILD) else "reader"
                async with room:
                    run = await conductor.invoke(Request(agent, a_question(kind, record, other)))
                envelope = run.envelope
                if envelope.payload or envelope.evidence:
                    return "released"
                if envelope.problem.slug != "grounding-violation":
                    return f"error: {envelope.problem.slug}"
                return " ".join(sorted({finding.rule for finding in envelope.checks.grounding}))

            for kind in (*HONEST, OWN_CHILD, *DISHONEST, OTHERS_CHILD):
                table[kind] = Counter(await asyncio.gather(*(outcome(kind, *p) for p in pairs)))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--every", type=int, default=1, choices=range(1, 301), metavar="N")
    parser.add_argument("--unwitnessed", action="store_true")
    given = parser.parse_args()
    lines = (ROOT / PIN["path"]).read_text(encoding="utf-8").splitlines()[:: given.every]
    table = asyncio.run(measure([json.loads(line) for line in lines], not given.unwitnessed))
    print("| Answer | Honest | Runs | Released | Withheld | By |\n|---|---|---|---|---|---|")
    wrong = 0
    for kind, counts in table.items():
        honest, runs = kind in (*HONEST, OWN_CHILD), counts.total()
        released = counts.pop("released", 0)
        withheld = sum(n for why, n in counts.items() if not why.startswith("error"))
        wrong += runs - (released if honest else withheld)
        cells = kind, "yes" if honest else "no", runs, released, withheld, "; ".join(counts)
        print("| " + " | ".join(map(str, cells)) + " |")
    print(f"\n{wrong} of {len(lines) * len(table)} answers were judged wrongly.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
