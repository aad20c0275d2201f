"""Figures about the runs that a principal may read. Counts are exact; the rest is of a sample."""

import asyncio
import math
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise
from typing import get_args

from pydantic import BaseModel, Field

from dd_harness.base.clock import now, stamp
from dd_harness.conductor.recorder import REFERRED
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing
from dd_harness.ledger.record import WAITING
from dd_harness.ledger.store import Query, Reader
from dd_harness.ledger.view import View, visible_to
from dd_sdk.contract import Status

SAMPLE = 300
PERIODS = {"day": (3600, 24), "week": (6 * 3600, 28), "month": (86400, 30)}
"""The seconds in a bucket, and the number of buckets. The last is the one that holds now."""

_FAULTS = ("agent-unavailable", "agent-timeout", "agent-error")


class Bucket(BaseModel):
    start: str
    counts: dict[str, int] = Field(description="By `outcome.status`, and `working`.")


class Sampled(BaseModel):
    runs: int
    faults: int = Field(description="The agent was down, late or answered nonsense.")
    withheld: int = Field(description="Grounding violations.")
    median_ms: float | None = Field(description="Of runs that called an agent; without reviews.")
    p95_ms: float | None
    model_calls: int | None = Field(description="Those that were metered. Null: unknown.")
    cost: dict[str, str] | None = Field(description="What is known, by currency. Null: unknown.")
    unmetered_runs: int = Field(
        description="Their agent called no model through the harness, so its use is unknown."
    )
    unpriced: int = Field(description="Runs that called a model at an unknown cost.")


class Figures(BaseModel):
    bucket_s: int
    bucket_count: int
    buckets: list[Bucket] = Field(description="Those that hold a run, oldest first.")
    waiting: int = Field(description="Reviews that wait, whenever they were asked for.")
    sample: Sampled = Field(description=f"Of the period's newest {SAMPLE} runs.")
    agents: dict[str, Sampled] = Field(description="The same sample, by agent.")


async def figures(store: Reader, viewer: Principal, period: str) -> Figures:
    (width, count), visible = PERIODS[period], visible_to(store.keys, viewer)
    last = int(now().timestamp()) // width
    edges = [
        stamp(datetime.fromtimestamp(n * width, UTC)) for n in range(last - count + 1, last + 2)
    ]
    buckets = [
        Bucket(start=since, counts=counts)
        for since, until in pairwise(edges)
        if (counts := await _counts(store, replace(visible, since=since, until=until)))
    ]
    by_agent: dict[str, list[View]] = defaultdict(list)
    for row in await store.runs(replace(visible, since=edges[0]), limit=SAMPLE):
        await asyncio.sleep(0)  # calls go first
        by_agent[row.agent].append(await listing.find(store, viewer, row.id))
    return Figures(
        bucket_s=width,
        bucket_count=count,
        buckets=buckets,
        waiting=await store.count(replace(visible, states=[WAITING], tag=REFERRED)),
        sample=_sampled([seen for runs in by_agent.values() for seen in runs]),
        agents={name: _sampled(runs) for name, runs in sorted(by_agent.items())},
    )


async def _counts(store: Reader, query: Query) -> dict[str, int]:
    counts = Counter[str]()
    if await store.runs(query, limit=1):
        for status in get_args(Status):
            await asyncio.sleep(0)
            counts[status] = await store.count(replace(query, status=status))
        counts["working"] = await store.count(replace(query, states=["working"]))
    return dict(+counts)


def _sampled(runs: list[View]) -> Sampled:
    envelopes = [seen.document for seen in runs if seen.document]
    slugs = Counter(e["problem"]["type"].rpartition("/")[2] for e in envelopes if "problem" in e)
    used = [envelope["usage"] for envelope in envelopes if "usage" in envelope]
    cost: dict[str, Decimal] = defaultdict(Decimal)
    for usage in used:
        for part in usage["cost"] or usage.get("at_least", {}).get("cost") or ():
            cost[part["currency"]] += Decimal(part["amount"])
    times = sorted(ms for seen in runs if (ms := _took_ms(seen)) is not None)
    median, p95 = (times[math.ceil(q * len(times)) - 1] if times else None for q in (0.5, 0.95))
    unmetered = sum(map(_is_unmetered, runs))
    unpriced = sum(usage["cost"] is None for usage in used)
    amounts = {currency: f"{amount:f}" for currency, amount in sorted(cost.items())}
    return Sampled(
        runs=len(runs),
        faults=sum(slugs[slug] for slug in _FAULTS),
        withheld=slugs["grounding-violation"],
        median_ms=median,
        p95_ms=p95,
        model_calls=None if unmetered and not used else sum(one["model_calls"] for one in used),
        cost=None if (unmetered or unpriced) and not amounts else amounts,
        unmetered_runs=unmetered,
        unpriced=unpriced,
    )


def _is_unmetered(seen: View) -> bool:
    """Also a run that is under way or erased. All that a workflow itself spends is metered."""
    if seen.document is None:
        return True
    return not seen.document.keys() & {"usage", "workflow"} and _took_ms(seen) is not None


def _took_ms(seen: View) -> float | None:
    own = [span for span in seen.spans if span["origin"] == "harness"]
    if not any(span["name"] == "call" for span in own):
        return None
    start, end = min(span["start"] for span in own), max(span["end"] for span in own)
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() * 1000
