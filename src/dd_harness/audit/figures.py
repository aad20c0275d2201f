"""Figures about the runs that a principal may read. Times and faults are of a sample."""

import asyncio
import math
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import get_args

from pydantic import BaseModel, Field

from dd_harness.audit.report import Totals, tallied, totals
from dd_harness.base.clock import now, stamp
from dd_harness.conductor.recorder import REFERRED
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing
from dd_harness.ledger.record import WAITING
from dd_harness.ledger.store import Query, Reader, Row
from dd_harness.ledger.view import View, visible_to
from dd_sdk.contract import Status
from dd_sdk.documents import Json

SAMPLE = 300
PERIODS = {"day": (3600, 24), "week": (6 * 3600, 28), "month": (86400, 30)}
"""The seconds in a bucket, and the number of buckets. The last is the one that holds now."""

_FAULTS = ("agent-unavailable", "agent-timeout", "agent-error")


class Bucket(BaseModel):
    start: str
    counts: dict[str, int] = Field(description="By `outcome.status`, and `working`.")


class Sampled(BaseModel):
    faults: int = Field(description="The agent was down, late or answered nonsense.")
    median_ms: float | None = Field(description="Of runs that called an agent; without reviews.")
    p95_ms: float | None


class Sample(Sampled):
    runs: int


class AgentFigures(Totals, Sampled):
    """Exact totals, with the sample's times and faults."""


class Figures(BaseModel):
    bucket_s: int
    bucket_count: int
    buckets: list[Bucket] = Field(description="Those that hold a run, oldest first.")
    waiting: int = Field(description="Reviews that wait, whenever they were asked for.")
    total: Totals = Field(description="Of the whole period, as in a report.")
    sample: Sample = Field(description=f"Of the period's newest {SAMPLE} runs.")
    agents: dict[str, AgentFigures]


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
    within = replace(visible, since=edges[0])
    sample = []
    for row in await store.runs(within, limit=SAMPLE):
        await asyncio.sleep(0)  # calls go first
        sample.append((row, _took_ms(await listing.find(store, viewer, row.id, alone=True))))
    found, _ = await tallied(store, within)
    agents = {
        name: AgentFigures(
            **totals([tally for tally in found if tally.agent == name]),
            **_sampled([one for one in sample if one[0].agent == name]),
        )
        for name in sorted({tally.agent for tally in found} - {""})
    }
    return Figures(
        bucket_s=width,
        bucket_count=count,
        buckets=buckets,
        waiting=await store.count(replace(visible, states=[WAITING], tag=REFERRED)),
        total=Totals(**totals(found)),
        sample=Sample(runs=len(sample), **_sampled(sample)),
        agents=agents,
    )


async def _counts(store: Reader, query: Query) -> dict[str, int]:
    counts = Counter[str]()
    if await store.runs(query, limit=1):
        for status in get_args(Status):
            await asyncio.sleep(0)
            counts[status] = await store.count(replace(query, status=status))
        counts["working"] = await store.count(replace(query, states=["working"]))
    return dict(+counts)


def _sampled(runs: list[tuple[Row, float | None]]) -> Json:
    times = sorted(ms for _, ms in runs if ms is not None)
    median, p95 = (times[math.ceil(q * len(times)) - 1] if times else None for q in (0.5, 0.95))
    faults = sum(row.problem in _FAULTS for row, _ in runs)
    return {"faults": faults, "median_ms": median, "p95_ms": p95}


def _took_ms(seen: View) -> float | None:
    own = [span for span in seen.spans if span["origin"] == "harness"]
    if not any(span["name"] == "call" for span in own):
        return None
    start, end = min(span["start"] for span in own), max(span["end"] for span in own)
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() * 1000
