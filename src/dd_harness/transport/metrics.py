"""Prometheus metrics. Each tenant has a tally of its own, so no label has to name one."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from dd_harness.conductor.harness import Harness
from dd_harness.conductor.recorder import REFERRED
from dd_harness.domain.usage import COUNTED, MODEL_SPANS, Usage
from dd_harness.ledger.kinds import Opening
from dd_harness.ledger.record import WAITING, Record
from dd_harness.ledger.store import Query
from dd_harness.ledger.view import tenant_of
from dd_harness.upstream.a2a import Health
from dd_sdk.documents import Json

MAX_TENANTS = 1000
"""The runs of any further tenant count only in the figures of the whole server."""
BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300)

_COUNTERS = {
    "dd_runs": ("Runs that have ended.", "agent", "outcome", "problem"),
    "dd_model_calls": ("Model calls through grants.", "agent", "model", "usage"),
    "dd_tokens": ("Tokens, as the models counted them.", "agent", "model", "type"),
    "dd_cost": ("What the counted tokens cost.", "agent", "model", "currency"),
}
_HISTOGRAMS = {
    "dd_run_seconds": ("From a run's admission until its result is on disk.", "agent"),
    "dd_step_seconds": ("The time of each step of a run.", "agent", "step"),
}

Series = tuple[str, ...]
"""A metric's name, and the values of its labels."""


@dataclass
class Traffic:
    """What the HTTP server counts. It belongs to no tenant."""

    connections: int = 0
    replies: Counter[int] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)


class _Tally:
    """Plain numbers: one thread writes them, so they need none of the client's locks."""

    def __init__(self) -> None:
        self.counts: dict[Series, float] = defaultdict(float)
        self.times: dict[Series, list[float]] = defaultdict(lambda: [0] * (len(BUCKETS_S) + 2))
        """A count for each bucket and for +Inf, and then the sum."""

    def observe(self, series: Series, seconds: float) -> None:
        cells = self.times[series]
        cells[bisect_left(BUCKETS_S, seconds)] += 1
        cells[-1] += max(seconds, 0)  # the clock may have been set back

    def add(self, other: "_Tally") -> None:
        for series, count in other.counts.items():
            self.counts[series] += count
        for series, cells in other.times.items():
            self.times[series] = [a + b for a, b in zip(self.times[series], cells, strict=True)]


class Metrics:
    def __init__(self, harness: Harness, traffic: Traffic) -> None:
        self._harness = harness
        self._traffic = traffic
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._process = ProcessCollector(registry=None)

    def hear(self, record: Record) -> None:
        if record.entries[-1].kind != "result" or record.evaluation:
            return
        known = record.tenant in self._tallies or len(self._tallies) < MAX_TENANTS
        tally, agent = self._tallies[record.tenant if known else ""], record.agent_id
        tally.counts["dd_runs", agent, record.status or "", record.problem or ""] += 1
        _time_steps(tally, agent, record.opening, record.spans)
        # A held answer's model calls are in its referral, and again in an approved result.
        for span in held["spans"] if (held := record.held) else record.spans:
            if span["name"] in MODEL_SPANS and span["origin"] == "witnessed":
                _count_usage(tally, agent, span["attributes"])

    async def exposition(self, tenant: str | None) -> bytes:
        """One tenant's figures, by its pseudonym, or with `None` the whole server's."""
        total = _Tally()
        for name, tally in self._tallies.items():
            if tenant in (None, name):
                total.add(tally)
        families = [*_of_tally(total), *await self._of_now(tenant)]
        if tenant is None:
            families += self._of_server()
        registry = CollectorRegistry()
        registry.register(_Collected(families))
        return generate_latest(registry)

    async def _of_now(self, tenant: str | None) -> list[Metric]:
        harness, store = self._harness, self._harness.store
        agents = harness.snapshot.permitted()
        under_way: Counter[Series] = Counter({(agent.name,): 0 for agent in agents})
        under_way.update(
            (run.agent.name,)
            for run in harness.live.runs.values()
            if tenant is None or tenant == tenant_of(store.keys, run.case.principal)
            if not (run.entries and run.case.principal.evaluation)
        )
        health: dict[Series, float] = {
            (agent.name, state): getattr(agent, "health", "up") == state
            for agent in agents
            for state in get_args(Health)
        }
        writable = await store.writable()
        waiting = await store.count(Query(tenant=tenant, states=[WAITING], tag=REFERRED))
        return [
            _gauge("dd_runs_under_way", "Runs under way now.", under_way, "agent"),
            _gauge("dd_agent_health", "1 for the state last seen.", health, "agent", "state"),
            GaugeMetricFamily("dd_reviews_waiting", "Runs that wait for a steward.", waiting),
            GaugeMetricFamily("dd_ledger_writable", "1 while the ledger takes entries.", writable),
        ]

    def _of_server(self) -> Iterator[Metric]:
        traffic, queued = self._traffic, self._harness.slots.queued
        yield GaugeMetricFamily("dd_queue_depth", "Calls that wait for a slot.", queued)
        yield GaugeMetricFamily("dd_connections", "Open connections.", traffic.connections)
        replies: dict[Series, float] = {
            (str(status),): count for status, count in traffic.replies.items()
        }
        yield _counter("dd_http_replies", "Replies of the routes.", replies, "status")
        dropped: dict[Series, float] = {
            (reason,): count for reason, count in traffic.dropped.items()
        }
        yield _counter("dd_connections_dropped", "Connections ended at a limit.", dropped, "reason")
        yield from self._process.collect()


@dataclass(eq=False)
class _Collected:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def _time_steps(tally: _Tally, agent: str, opening: Opening, spans: Sequence[Json]) -> None:
    read, end = datetime.fromisoformat, None
    for span in spans:
        if span["origin"] == "harness":
            end = read(span["end"])
            took = (end - read(span["start"])).total_seconds()
            tally.observe(("dd_step_seconds", agent, span["name"]), took)
    if end and opening:
        now = time.time()
        tally.observe(("dd_step_seconds", agent, "record"), now - end.timestamp())
        tally.observe(("dd_run_seconds", agent), now - read(opening["at"]).timestamp())


def _count_usage(tally: _Tally, agent: str, attributes: Json) -> None:
    usage, model = Usage.of_span(attributes, *COUNTED), attributes["dd.model.target"]
    short = "dd.at_most.input_tokens" in attributes
    known = "uncounted" if short else "priced" if usage.cost else "unpriced"
    if attributes.get("dd.model.turned_away"):
        known = "none"
    tally.counts["dd_model_calls", agent, model, known] += 1
    for kind, tokens in (("input", usage.input_tokens), ("output", usage.output_tokens)):
        if tokens is not None:
            tally.counts["dd_tokens", agent, model, kind] += tokens
    if usage.cost:
        tally.counts["dd_cost", agent, model, usage.cost.currency] += float(usage.cost.amount)


def _of_tally(tally: _Tally) -> Iterator[Metric]:
    for name, (about, *labels) in _COUNTERS.items():
        counts = {series[1:]: n for series, n in tally.counts.items() if series[0] == name}
        yield _counter(name, about, counts, *labels)
    bounds = [*(str(float(bound)) for bound in BUCKETS_S), "+Inf"]
    for name, (about, *labels) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(name, about, labels=labels)
        for series, (*cells, total) in tally.times.items():
            if series[0] == name:
                buckets = list(zip(bounds, accumulate(cells), strict=True))
                family.add_metric(series[1:], buckets, total)
        yield family


def _counter(name: str, about: str, values: Mapping[Series, float], *labels: str) -> Metric:
    family = CounterMetricFamily(name, about, labels=labels)
    for series, value in values.items():
        family.add_metric(series, value)
    return family


def _gauge(name: str, about: str, values: Mapping[Series, float], *labels: str) -> Metric:
    family = GaugeMetricFamily(name, about, labels=labels)
    for series, value in values.items():
        family.add_metric(series, value)
    return family
