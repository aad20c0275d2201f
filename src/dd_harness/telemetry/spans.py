"""A recorded run as OpenTelemetry spans, in the GenAI conventions, with no content."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from dd_harness.review.assessor import decision_of
from dd_harness.runs.record import ANSWERS, Record
from dd_sdk.documents import Json

_SCOPE = InstrumentationScope("dd-harness", version("dd-harness"))
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_OPENING = ("at", "trace_id", "span_id", "parent_span_id", "agent_version", "policy_bundle_ref")
_KEPT = ("gen_ai.", "dd.cost.", "dd.model.target", "dd.model.boundary", "error.type")
_RENAMED = {"snapshot_ref": "gen_ai.data_source.id", "source_id": "dd.source_id", "hits": "dd.hits"}


@dataclass(slots=True)
class Attempt:
    """What is exported of the way to one envelope. It holds neither request nor reply."""

    invocation_id: str
    agent: str
    opening: Json
    facts: Json
    spans: Sequence[Json]
    end: str
    durable_ns: int | None = None
    """When the entry was known to be on disk."""


def new_attempts(record: Record) -> list[Attempt]:
    """That of the newest entry, and any that nobody heard of because an assessor settled it."""
    attempts, opening, held = [], {}, False
    for entry in record.entries:
        body = entry.body or {}
        if "run" in body:
            opening = {name: body["run"].get(name) for name in _OPENING}
        if entry.kind not in ANSWERS or not opening:
            continue
        spans = [s for s in body.get("spans", ()) if not held or s["origin"] == "harness"]
        attempt = Attempt(record.id, record.facts["agent"], opening, entry.facts, spans, entry.at)
        if entry is record.entries[-1]:
            attempt.durable_ns = time.time_ns()
        if attempt.durable_ns or decision_of(body.get("assessment")):
            attempts.append(attempt)
        held = held or "reply" in body
        if entry.kind != "result":  # a rejection or an expiry has no opening of its own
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
    ids, name = (own, opening["parent_span_id"]), f"invoke_agent {attempt.agent}"
    yield span(name, ids, SpanKind.CLIENT, first, last, _about_run(attempt))
    for step in attempt.spans:
        times = _nanoseconds(step["start"]), _nanoseconds(step["end"])
        if step["origin"] == "harness":
            ids, steps_end = (call_id if step["name"] == "call" else _new_id(), own), times[1]
            yield span(step["name"], ids, SpanKind.INTERNAL, *times, {"dd.origin": "harness"})
        else:
            about = _about_work(step)
            subject = about.get("gen_ai.request.model") or about.get("gen_ai.data_source.id")
            name = f"{step['name']} {subject}" if subject else step["name"]
            yield span(name, (_new_id(), call_id), SpanKind.CLIENT, *times, about)
    if steps_end:
        about = {"dd.origin": "harness"}
        yield span("record", (_new_id(), own), SpanKind.INTERNAL, steps_end, last, about)


def _about_run(attempt: Attempt) -> Json:
    return {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "a2a",
        "gen_ai.agent.id": attempt.agent,
        "gen_ai.agent.name": attempt.agent,
        "gen_ai.agent.version": attempt.opening["agent_version"],
        "dd.invocation_id": attempt.invocation_id,
        "dd.outcome": attempt.facts["status"],
        "dd.policy_bundle_ref": attempt.opening["policy_bundle_ref"],
        "error.type": attempt.facts.get("problem"),
    }


def _about_work(span: Json) -> Json:
    """An agent can write anything into a claimed span's attributes, so none of them leaves."""
    about = {"dd.origin": span["origin"]}
    if span["name"] in ("chat", "retrieval"):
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
