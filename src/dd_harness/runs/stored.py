"""The values of a run in the bodies of its entries, and back again."""

from dd_harness.agents.cards import Card
from dd_harness.agents.output import Output
from dd_harness.case import Failure
from dd_harness.clock import stamp
from dd_harness.grounding.verdict import Reply, Verdict, holds_output
from dd_harness.runs.record import Record
from dd_harness.runs.run import Run
from dd_harness.store.protocol import Reader
from dd_sdk.documents import Json

_TYPED_ERRORS = frozenset({*range(-32009, -32000), -32602})


def opening_of(run: Run) -> Json:
    """What an attempt began with."""
    case, place = run.case, run.place
    opening = {
        "invocation_id": run.id,
        "at": stamp(case.at),
        "request": run.kept.stored(),
        "principal": case.principal.stored(),
        "context_id": place.context_id,
        "turn": place.turn,
        "upstream": place.upstream,
        "policy_bundle_ref": case.profile.ref,
        "policy_digest": case.profile.digest,
        "sources_digest": run.snapshot.sources.digest,
        "trace_id": run.trace.trace_id,
        "span_id": run.trace.span_id,
    }
    optional = {
        "parent": run.parent.id if run.parent else None,
        "release": run.snapshot.release,
        "lineage": list(case.lineage),
        "parent_span_id": run.trace.parent_span_id,
        "earlier": place.earlier,
        "standing": case.standing.stored(),
        "external": run.agent.options.boundary == "external",
        "request_digest": run.asked_digest,
        "idempotent": run.agent.options.idempotent,
    }
    opening |= {name: value for name, value in optional.items() if value}
    if run.forwarded is not None:
        opening["forwarded"] = run.forwarded
    if isinstance(case.card, Card):
        opening |= {"card_digest": case.card.digest, "agent_version": case.card.version}
        if case.card.spec:
            opening["grounding_mode"] = case.card.spec.grounding_mode
    return opening


def body_of(run: Run, reply: Reply | None, verdict: Verdict) -> Json:
    """The trace, the agent's reply, and what is released: the `envelope`, `reply` or nothing."""
    body: Json = {
        "spans": [*run.trace.spans, *(reply.witnessed if reply else ()), *verdict.claimed]
    }
    if verdict.withheld or (verdict.failure and verdict.failure.found):
        body["withheld"] = {
            "findings": [finding.in_full() for finding in verdict.findings],
            "sources": [check.in_full() for check in verdict.sources],
            "found": verdict.failure.found if verdict.failure else None,
        }
    if reply is None:
        return body
    body["reply"] = reply.output.stored()
    if reply.failure:
        body["failure"] = vars(reply.failure)
    if reply.children:
        body["children"] = list(reply.children)
    if run.shown_content or not verdict.withheld:
        body["released"] = "reply" if run.case.is_plain else "envelope"
    found = (reply.failure and reply.failure.found) or {}
    if run.case.is_plain and found.get("code") in _TYPED_ERRORS:
        held = holds_output(run.case, run.sources)
        body["agent_error"] = {"code": found["code"], "message": None if held else found["message"]}
    return body


async def reply_in(store: Reader, body: Json) -> Reply:
    """The reply that a result or a referral keeps."""
    children: Json = {}
    for child_id in body.get("children", ()):
        if (child := await Record.load(store, child_id)) and "envelope" in child.ending:
            children[child_id] = child.ending["envelope"]
    failure = Failure(**body["failure"]) if "failure" in body else None
    witnessed = [span for span in body["spans"] if span["origin"] == "witnessed"]
    return Reply(Output(**body["reply"]), failure, witnessed, children)
