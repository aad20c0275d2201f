"""Sends recorded runs to a collector as OpenTelemetry spans, in the GenAI conventions.

The spans have no content, and leave from a thread that no caller waits for.
"""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dd_harness.conductor.guards import decision_of
from dd_harness.conductor.run import Live
from dd_harness.ledger.kinds import REFERRAL, RESULT, RunFacts
from dd_harness.ledger.record import ANSWERS, Record, answer_in, opening_in
from dd_sdk.documents import Json

_SCOPE = InstrumentationScope("dd-harness", version("dd-harness"))
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_OPENING = ("at", "trace_id", "span_id", "parent_span_id", "agent_version", "policy_bundle_ref")
_KEPT = (
    *("gen_ai.", "dd.cost.", "dd.at_most.", "dd.model.target", "dd.model.boundary", "error.type"),
    *("dd.tied_by", "dd.invocation_id", "dd.tool.digest", "dd.outcome", "dd.model.refused"),
)
_SUBJECTS = ("gen_ai.request.model", "gen_ai.data_source.id", "gen_ai.tool.name")
_RENAMED = {"snapshot_ref": "gen_ai.data_source.id", "source_id": "dd.source_id", "hits": "dd.hits"}


@dataclass(slots=True)
class Attempt:
    """What is exported of the way to one envelope. It holds neither request nor reply."""

    invocation_id: str
    agent: str
    opening: Json
    facts: RunFacts
    spans: Sequence[Json]
    end: str
    of_tool: bool
    durable_ns: int | None = None
    """When the entry was known to be on disk."""


def new_attempts(record: Record) -> list[Attempt]:
    """That of the newest entry, and any that nobody heard of because an assessor settled it."""
    attempts: list[Attempt] = []
    opening: Json = {}
    held = False
    for entry in record.entries:
        if began := opening_in(entry):
            opening = {name: began.get(name) for name in _OPENING}
        answer, referral = answer_in(entry), REFERRAL.of(entry)
        if answer is None or not opening:
            continue
        spans = answer.body.get("spans", []) if answer.body else []
        spans = [s for s in spans if not held or s["origin"] == "harness"]
        of_tool = record.kind == "tool"
        attempt = Attempt(
            record.id, record.agent_id, opening, answer.facts, spans, entry.at, of_tool
        )
        if entry is record.entries[-1]:
            attempt.durable_ns = time.time_ns()
        assessment = referral.body["assessment"] if referral and referral.body else None
        if attempt.durable_ns or decision_of(assessment):
            attempts.append(attempt)
        held = held or "reply" in (answer.body or ())
        if entry.kind != RESULT:  # a rejection or an expiry has no opening of its own
            after = {"parent_span_id": opening["span_id"], "span_id": _new_id(), "at": entry.at}
            opening = opening | after
    return attempts


def spans_of(attempt: Attempt, resource: Resource) -> Iterator[ReadableSpan]:
    opening, trace_id = attempt.opening, int(attempt.opening["trace_id"], 16)
    first = _nanoseconds(opening["at"])
    last = max(first, attempt.durable_ns or _nanoseconds(attempt.end))

    def context(span_id: str) -> SpanContext:
        return SpanContext(trace_id, int(span_id, 16), False, _SAMPLED)

    def span(
        name: str, ids: tuple[str, str | None], kind: SpanKind, start: int, end: int, about: Json
    ) -> ReadableSpan:
        start = min(max(start, first), last)  # an agent's clock may say anything
        return ReadableSpan(
            name,
            context(ids[0]),
            context(ids[1]) if ids[1] else None,
            resource,
            {key: value for key, value in about.items() if value is not None},
            kind=kind,
            status=Status(StatusCode.ERROR if about.get("error.type") else StatusCode.UNSET),
            start_time=start,
            end_time=min(max(end, start), last),
            instrumentation_scope=_SCOPE,
        )

    own, call_id, steps_end = opening["span_id"], _new_id(), None
    operation = "tools/call" if attempt.of_tool else "invoke_agent"
    ids, name = (own, opening["parent_span_id"]), f"{operation} {attempt.agent}"
    yield span(name, ids, SpanKind.CLIENT, first, last, _about_run(attempt))
    for step in attempt.spans:
        times = _nanoseconds(step["start"]), _nanoseconds(step["end"])
        if step["origin"] == "harness":
            ids, steps_end = (call_id if step["name"] == "call" else _new_id(), own), times[1]
            yield span(step["name"], ids, SpanKind.INTERNAL, *times, {"dd.origin": "harness"})
        else:
            about = _about_work(step)
            subject = next(filter(None, map(about.get, _SUBJECTS)), None)
            name = f"{step['name']} {subject}" if subject else step["name"]
            yield span(name, (_new_id(), call_id), SpanKind.CLIENT, *times, about)
    if steps_end:
        about = {"dd.origin": "harness"}
        yield span("record", (_new_id(), own), SpanKind.INTERNAL, steps_end, last, about)


def _about_run(attempt: Attempt) -> Json:
    """A tool's run names no operation, or its call would be counted twice: its parent has one."""
    name, version = attempt.agent, attempt.opening["agent_version"]
    if attempt.of_tool:
        callee = {
            "mcp.method.name": "tools/call",
            "gen_ai.tool.name": name,
            "dd.tool.digest": version,
        }
    else:
        callee = {"gen_ai.operation.name": "invoke_agent", "gen_ai.provider.name": "a2a"}
        callee |= {
            "gen_ai.agent.id": name,
            "gen_ai.agent.name": name,
            "gen_ai.agent.version": version,
        }
    return callee | {
        "dd.invocation_id": attempt.invocation_id,
        "dd.outcome": attempt.facts["status"],
        "dd.policy_bundle_ref": attempt.opening["policy_bundle_ref"],
        "error.type": attempt.facts.get("problem"),
    }


def _about_work(span: Json) -> Json:
    """An agent can write anything into a claimed span's attributes, so none of them leaves."""
    about = {"dd.origin": span["origin"]}
    if span["name"] in ("chat", "embeddings", "retrieval"):
        about["gen_ai.operation.name"] = span["name"]
    if span["origin"] == "witnessed":
        for name, value in span["attributes"].items():
            if name in _RENAMED or name.startswith(_KEPT):
                about[_RENAMED.get(name, name)] = value
    return about


def _nanoseconds(moment: str) -> int:
    return round(datetime.fromisoformat(moment).timestamp() * 1e6) * 1000


def _new_id() -> str:
    return os.urandom(8).hex()


MAX_WAITING_RUNS = 4096
BATCH_SPANS = 512
BATCH_RUNS = 64
"""So many waiting runs are sent without waiting for the schedule."""
LAST_EXPORT_S = 3.0

log = logging.getLogger(__name__)


class Exporter:
    """The SDK's batch processor takes finished spans, which would be built on the reply path."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._delay_s = max(int(os.environ.get("OTEL_BSP_SCHEDULE_DELAY") or 1000), 10) / 1000
        self._resource = Resource.create()
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": "dd-harness"}))
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        self._collector = OTLPSpanExporter()
        # It would log each retry. One line says when export fails, and one when it works again.
        logging.getLogger(OTLPSpanExporter.__module__).setLevel(logging.CRITICAL)
        self._waiting: deque[tuple[Attempt, str | None]] = deque()
        self._overflowed = self._failing = self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name="otlp", daemon=True)
        self._thread.start()

    def hear(self, record: Record) -> None:
        if record.entries[-1].kind not in ANSWERS:
            return
        if len(self._waiting) >= MAX_WAITING_RUNS:
            if not self._overflowed:
                log.warning("traces are being dropped: %d wait for export", MAX_WAITING_RUNS)
            self._overflowed = True
            return
        traceparent = self._callers_traceparent(record)
        self._waiting.extend((attempt, traceparent) for attempt in new_attempts(record))
        if len(self._waiting) == BATCH_RUNS:
            self._wake.set()

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        await asyncio.to_thread(self._thread.join, LAST_EXPORT_S)

    def _callers_traceparent(self, record: Record) -> str | None:
        """Of the call that began it all, so that a trace is sampled whole or not at all."""
        entries, run = record.entries, self._live.runs.get(record.id)
        while run and run.parent:
            run = run.parent
            entries = tuple(run.entries)
        if not entries:
            return run.request.traceparent if run else None
        first = opening_in(entries[0])
        return first["request"].get("traceparent") if first else None

    def _work(self) -> None:
        while not self._closing or self._waiting:
            if not self._closing:
                self._wake.wait(self._delay_s)
                self._wake.clear()
            while self._waiting:
                try:
                    self._send(self._batch())
                except Exception:
                    log.exception("a batch of traces could not be exported")
            self._overflowed = False

    def _batch(self) -> list[ReadableSpan]:
        spans: list[ReadableSpan] = []
        while self._waiting and len(spans) < BATCH_SPANS:
            attempt, traceparent = self._waiting.popleft()
            parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""})
            trace_id = int(attempt.opening["trace_id"], 16)
            sampling = self._sampler.should_sample(parent, trace_id, "invoke_agent")
            if sampling.decision is Decision.RECORD_AND_SAMPLE:
                spans += spans_of(attempt, self._resource)
        return spans

    def _send(self, spans: list[ReadableSpan]) -> None:
        if not spans:
            return
        failed = self._collector.export(spans) is not SpanExportResult.SUCCESS
        if failed and not self._failing:
            remedy = "check that it is up, and the OTEL_EXPORTER_OTLP_* variables"
            log.warning("the collector takes no traces, so they are dropped; %s", remedy)
        elif self._failing and not failed:
            log.info("the collector takes traces again")
        self._failing = failed
