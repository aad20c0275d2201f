"""Writes every entry of a run, and reads their bodies back. docs/ledger.md lists the kinds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import cast

from dd_harness.base.clock import now, stamp, uuid7
from dd_harness.base.errors import Refused
from dd_harness.base.jobs import Background
from dd_harness.base.problems import PROBLEMS
from dd_harness.base.room import aside
from dd_harness.checks import budgets
from dd_harness.checks.decision import Decision
from dd_harness.checks.redaction import screen_output
from dd_harness.conductor import envelopes, sealing
from dd_harness.conductor.approvals import binding
from dd_harness.conductor.circuits import DENIALS, Circuits
from dd_harness.conductor.run import Live, Pause, Place, Progress, Run
from dd_harness.conductor.tasks import turn_key
from dd_harness.domain.answer import Output, Reply, tool_result
from dd_harness.domain.card import Card
from dd_harness.domain.events import PAUSED
from dd_harness.domain.evidence import Evidence
from dd_harness.domain.failure import Failure, Referral
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.domain.request import Request
from dd_harness.ledger import kinds, once, tallies
from dd_harness.ledger.entries import Draft, Entry
from dd_harness.ledger.kinds import (
    ClosedFacts,
    Ending,
    FirstFacts,
    Observed,
    Opening,
    PauseFacts,
    ReferralBody,
    ResultFacts,
    Review,
    RunFacts,
    StateFacts,
    WaitingFacts,
)
from dd_harness.ledger.receipts import asked_in
from dd_harness.ledger.record import ANSWERS, WAITING, WORKING, Record, facts_in
from dd_harness.ledger.store import Conflict, Reader, Store
from dd_harness.ledger.view import (
    context_of,
    in_project,
    keyed_hash,
    owner_of,
    tags_citing,
    tenant_of,
)
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

_TYPED_ERRORS = frozenset({*range(-32009, -32000), -32602})


def opening_of(run: Run) -> Opening:
    """What an attempt began with."""
    case, place = run.case, run.place
    opening: Opening = {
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
    if run.parent_id:
        opening["parent"] = run.parent_id
    if run.snapshot.release:
        opening["release"] = run.snapshot.release
    if case.lineage:
        opening["lineage"] = list(case.lineage)
    if run.trace.parent_span_id:
        opening["parent_span_id"] = run.trace.parent_span_id
    if place.earlier:
        opening["earlier"] = place.earlier
    if standing := case.standing.stored():
        opening["standing"] = standing
    if run.agent.options.boundary == "external":
        opening["external"] = True
    if run.asked_digest:
        opening["request_digest"] = run.asked_digest
    if run.agent.options.idempotent:
        opening["idempotent"] = True
    if run.forwarded is not None:
        opening["forwarded"] = run.forwarded
    if isinstance(case.card, Card):
        opening |= {"card_digest": case.card.digest, "agent_version": case.card.version}
        if case.card.spec:
            opening["grounding_mode"] = case.card.spec.grounding_mode
    return opening


def body_of(run: Run, decision: Decision) -> Observed:
    """The trace, the agent's reply, and what is released: the `envelope`, `reply` or nothing."""
    reply, answer, failure = decision.reply, decision.answer, decision.failure
    spans = [*run.trace.spans, *(reply.witnessed if reply else ()), *answer.claimed]
    body: Observed = {"spans": spans}
    if decision.withheld or (failure and failure.found):
        body["withheld"] = {
            "findings": [finding.in_full() for finding in decision.findings],
            "sources": [record.source_check() for record in answer.records],
            "found": failure.found if failure else None,
        }
    if verdicts := answer.verdicts:
        if verdicts.items and "withheld" in body:
            body["withheld"]["claims"] = verdicts.items
        if verdicts.judged:
            body["judged"] = verdicts.judged
    if reply is None:
        return body
    body["reply"] = reply.output.stored()
    if reply.failure:
        body["failure"] = vars(reply.failure)
    if reply.children:
        body["children"] = list(reply.children)
    if reply.tool_results:
        body["tool_results"] = [_stored(result) for result in reply.tool_results]
    if reply.tool_calls:
        body["tool_calls"] = dict(reply.tool_calls)
    if run.shown_content or not decision.withheld:
        body["released"] = "reply" if run.case.is_plain else "envelope"
    found = (reply.failure and reply.failure.found) or {}
    if run.case.is_plain and found.get("code") in _TYPED_ERRORS:
        held = decision.holds_stream()
        body["agent_error"] = {"code": found["code"], "message": None if held else found["message"]}
    return body


async def reply_in(store: Reader, body: Observed) -> Reply:
    """The reply that a result or a referral keeps."""
    loaded = [await Record.load(store, child_id) for child_id in body.get("children", ())]
    records = {f"invocation:{child.id}": child for child in loaded if child}
    children = {child.id: child.envelope for child in records.values() if child.envelope}
    results = []
    for kept in body.get("tool_results", ()):
        name, tool = kept["source_id"], kept["tool"]
        if "content" in kept:
            results.append(Evidence("tool", name, kept["content"], "claimed", tool=tool))
        elif name in records:
            results.append(tool_result(records[name].id, tool, Output(**records[name].reply)))
    failure = Failure(**body["failure"]) if "failure" in body else None
    witnessed = [span for span in body["spans"] if span["origin"] == "witnessed"]
    return Reply(
        Output(**body["reply"]),
        failure,
        witnessed,
        children,
        tool_results=results,
        tool_calls=body.get("tool_calls", {}),
    )


def _stored(result: Evidence) -> kinds.ToolResult:
    stored: kinds.ToolResult = {"source_id": result.source_id, "tool": str(result.tool)}
    return stored if result.known == "witnessed" else {**stored, "content": result.content}


async def _request_hash(request: Request) -> str:
    return await aside(request.size, content_hash, asked_in(request))


REFERRED = "referred"
"""The tag of every run that has waited for a steward."""
PAUSE = "pause"
"""The tag of a workflow that has waited for its steps."""
PAUSE_MARGIN_S = 60
"""A pause outlasts its steps' reviews, so that the workflow sees them expire."""


class Recorder:
    def __init__(self, store: Store, live: Live, shared: Principal | None) -> None:
        self._shared = shared
        self.keys = store.keys
        self.store = store
        self._live = live
        self._writing = Background()
        self._kept: set[str] = set()

    async def intent(self, run: Run, grant_digest: str | None) -> Failure | None:
        """Take the call from the budgets, or say which is spent."""
        goes_on = run.durable and kinds.INTENT.among(run.entries)
        charge = budgets.Charge() if goes_on else budgets.for_call(self.keys, run.case)
        facts: StateFacts = {"state": WORKING, "status": None, "expires": None}
        try:
            await self._append(run, kinds.INTENT.draft(facts, {"grant": grant_digest}), charge)
        except Conflict as conflict:
            if conflict.what != "counter":
                raise
            return charge.refusal(conflict.name)
        if run.case.kind == "tool":
            run.tool_calls[run.case.agent_id] = run.case.terms.action_class
        self._live.announce_start(run)
        return None

    async def write(self, run: Run, draft: Draft, charge: budgets.Charge | None = None) -> None:
        """Write an entry in the course of a call, even if its writer is interrupted."""
        await self._writing.to_its_end(self._write(run, draft, charge or budgets.Charge()))

    async def _write(self, run: Run, draft: Draft, charge: budgets.Charge) -> None:
        try:
            await self._append(run, draft, charge)
        except Conflict as conflict:
            if conflict.what != "counter":
                raise
            raise Refused("budget-exceeded", charge.refusal(conflict.name).detail) from None

    def storable(self, run: Run, digest: str) -> str:
        """The hash of some of the run's text, in the form that the ledger may keep."""
        return keyed_hash(self.keys, run.id, digest) if run.case.profile.privacy.stored else digest

    def scoped_key(self, run: Run, key: object) -> str:
        """An idempotency key that has a meaning only within one run."""
        return self.store.keys.pseudonym("scoped", run.id, str(key))

    async def late(self, run: Run, output: Output) -> None:
        """Keep a reply that came after the run's end, unless another replica now has the run."""
        kept = await screen_output(run.case.profile.privacy.stored, output)
        if Record(await self.store.entries(run.id)).state != WORKING:
            await self.store.append(kinds.LATE.draft({}, {"reply": kept.stored()}, run.id))

    async def referral(
        self, run: Run, decision: Decision, referral: Referral, assessment: Json | None
    ) -> Record:
        """The run waits. A reply is kept, and nothing of it is released."""
        expires = stamp(referral.expires)
        review: Review = {
            "reason": referral.reason,
            "expires": expires,
            "stage": referral.stage,
            "grounds": list(referral.grounds),
            "binds": await binding(run.case, run.kept),
        }
        body: ReferralBody = {
            **body_of(run, replace(decision, withheld=decision.reply is not None)),
            "held": decision.answer.held if decision.reply else None,
            "assessment": assessment,
            "review": review,
            "envelope": envelopes.of_referral(
                run.opening or opening_of(run), run, decision, referral
            ),
        }
        await self._append(run, kinds.REFERRAL.draft(_waiting(expires, REFERRED), body))
        if run.parent and run.case.kind == "tool":
            run.parent.keep_child(run.id, body["envelope"])
        return Record(run.entries)

    async def pause(self, run: Run, decision: Decision, pause: Pause) -> Record:
        last = datetime.fromisoformat(max(step.expires or "" for step in pause.steps))
        expires = stamp(last + timedelta(seconds=PAUSE_MARGIN_S))
        facts: PauseFacts = {
            **_waiting(expires, PAUSE),
            "awaits": [step.id for step in pause.steps],
        }
        envelope = envelopes.of_pause(run.opening or opening_of(run), run, decision, pause)
        body: Ending = {"envelope": envelope, "spans": run.trace.spans}
        await self._append(run, kinds.PAUSE.draft(facts, body))
        return self.announce(run, Record(run.entries))

    def progress(self, run: Run, text: str, metadata: Json) -> None:
        message = {"messageId": uuid7(), "role": "ROLE_AGENT", "parts": [{"text": text}]}
        self._live.publish(run.place.task_id, Progress(WORKING, message, metadata), run)

    def announce(self, run: Run, record: Record) -> Record:
        self._live.publish(run.place.task_id, record, run)
        return record

    async def result(self, run: Run, decision: Decision) -> Record:
        envelope = envelopes.of_decision(run.opening or opening_of(run), run, decision)
        body: Ending = {"envelope": envelope, **body_of(run, decision)}
        facts, reply = _ending(envelope), decision.reply
        if reply and (body.get("released") == "reply" and not reply.failure):
            facts["state"] = reply.output.state
        if facts["state"] in PAUSED:
            facts["expires"] = stamp(now() + timedelta(seconds=run.case.profile.paused_expires_s))
        if run.place.earlier and _not_taken(decision.failure, body):
            paused = run.place.earlier["paused"]
            facts["state"], facts["expires"] = paused["state"], paused["expires"]
        if cited := {record.source_id for record in decision.answer.records}:
            facts["tags"] = sorted({tag for name in cited for tag in tags_citing(self.keys, name)})
        if run.asked and (run.durable or kinds.REFERRAL.among(run.entries)):
            await sealing.discard(self.store, run.id)  # first, so that no crash can leave it
        await self._append(run, kinds.RESULT.draft(facts, body))
        if run.parent and run.case.kind != "guard":
            run.parent.keep_child(run.id, envelope)
        record = Record(run.entries)
        if decision.failure and run.case.kind != "guard" and not run.case.principal.evaluation:
            await self._count_denial(record, run.case.profile)
        return self.announce(run, record)

    async def settle(
        self, record: Record, failure: Failure, profile: Profile | None = None
    ) -> Record:
        """End a run that is not under way. Raises `Conflict` if it has moved on."""
        envelope = envelopes.of_failure(record, failure)
        if record.request_is_partial:
            await sealing.discard(self.store, record.id)
        body: Ending = {"envelope": envelope}
        if not record.erased:
            body["request_hash"] = await _request_hash(record.request)
        draft = kinds.RESULT.draft(_ending(envelope), body, record.id)
        draft = replace(draft, facts=self._tallied(draft.facts, record.entries, draft.body))
        record = await self._continue(record, draft)
        if profile:
            await self._count_denial(record, profile)
        return record

    async def close(self, record: Record, detail: str) -> Record:
        """End a paused task without another turn. Raises `Conflict` if it has had one."""
        facts: ClosedFacts = {"state": "canceled", "expires": None, "keys": [turn_key(record.id)]}
        return await self._continue(
            record, kinds.CLOSED.draft(facts, {"detail": detail}, record.id)
        )

    async def _count_denial(self, record: Record, profile: Profile) -> None:
        """A step's denial counts once, as that of its workflow."""
        denied = record.problem in DENIALS and record.kind != "step"
        if denied and profile.denial_circuit.counts(record.principal, self._shared):
            await Circuits(self.store).count_denial(profile.denial_circuit, record)

    async def _continue(self, record: Record, draft: Draft) -> Record:
        record = await record.extended(self.store, draft)
        self._live.publish(record.task_id, record)
        return record

    async def _append(self, run: Run, draft: Draft, charge: budgets.Charge | None = None) -> None:
        """An attempt's first entry carries its opening, and a run's first entry its facts."""
        facts, body, opening = (
            draft.facts | (charge.facts if charge else {}),
            draft.body,
            run.opening,
        )
        if opening is None:
            await self._keep_configuration(run)
            body = {**kinds.RunBody(run=(opening := opening_of(run))), **body}
        if not run.entries:
            claims = run.case.kind != "tool" or draft.kind == kinds.REFERRAL
            place = run.place if claims else replace(run.place, keys=(), tags=())
            facts |= self._first_facts(run, place, facts.get("tags", []))
        if draft.kind in ANSWERS:  # as it is stored, so no guess at redacted text can be tested
            body = {**body, "request_hash": await _request_hash(run.kept)}
        if draft.kind == kinds.RESULT:
            facts = self._tallied(facts, run.entries, body)
        limits = charge.limits if charge else None
        async with run.writing:
            stored = await once.lean(body, run.place.earlier, run.entries)
            lean = Draft(draft.kind, run.id, facts, stored)
            entry = await self.store.append(lean, expect=len(run.entries), reserve=limits)
            if entry.body:  # else the run has been erased
                entry.body = body
            run.entries.append(entry)
        run.opening = opening
        may_wait = draft.kind == kinds.REFERRAL or (draft.kind == kinds.INTENT and run.durable)
        if run.asked and may_wait:
            await sealing.seal(self.store, run.id, run.asked)

    def _tallied(self, facts: Json, entries: Sequence[Entry], body: Json) -> Json:
        """A result's facts, with what its run adds to a report."""
        merged = cast(RunFacts, {**facts_in(entries[0]), **facts} if entries else facts)
        tallied: Json = {**tallies.facts_of(self.keys, merged, entries, cast(Ending, body))}
        tags = [*facts.get("tags", ()), *tallied.pop("tags")]
        return facts | tallied | ({"tags": tags} if tags else {})

    def _first_facts(self, run: Run, place: Place, tags: list[str]) -> Json:
        keys, principal = self.keys, run.case.principal
        project = [in_project(keys, run.request.project)] if run.request.project else []
        facts: FirstFacts = {
            "tenant": tenant_of(keys, principal),
            "owner": run.owner,
            "app": owner_of(keys, principal.via) if principal.via else "",
            "evaluation": principal.evaluation or "",
            "agent": run.case.agent_id,
            "task": place.task_id,
            "context": context_of(keys, place.context_id),
            "parent": run.parent.id if run.parent else "",
            "step": run.case.kind == "step",
            "tool": run.case.kind == "tool",
            "durable": run.durable,
            "previous": place.previous or "",
            "keys": list(place.keys),
            "tags": [*tags, *place.tags, *project],
        }
        return {name: value for name, value in facts.items() if value}

    async def _keep_configuration(self, run: Run) -> None:
        """Store the profile, the pins and the card once each, under their digests."""
        for what, held in (
            ("profile", run.case.profile),
            ("sources", run.snapshot.sources),
            ("card", run.case.card),
        ):
            if not isinstance(held, Failure) and held.digest not in self._kept:
                await self.keep(what, held.digest, held.document)

    async def keep(self, what: str, digest: str, document: Json) -> None:
        if digest not in self._kept:
            draft = kinds.DOCUMENT.draft({"what": what, "keys": [document_key(digest)]}, document)
            with suppress(Conflict):
                await self.store.append(draft)
            self._kept.add(digest)


def document_key(digest: str) -> str:
    return f"document:{digest}"


def _not_taken(failure: Failure | None, body: Observed) -> bool:
    """Whether the agent never took a turn, so that the caller may send it again or correct it."""
    if error := body.get("agent_error"):
        return error["code"] not in (-32001, -32004)  # these say that its task is gone
    return failure is not None and failure.slug == "agent-unavailable" and not failure.acted


def _waiting(expires: str, tag: str) -> WaitingFacts:
    return {"state": WAITING, "status": "referred", "expires": expires, "tags": [tag]}


def _ending(envelope: Json) -> ResultFacts:
    status = envelope["outcome"]["status"]
    if status != "failed":
        state = "input-required" if status == "suspended" else "completed"
        return {"state": state, "status": status, "expires": None}
    slug = envelope["problem"]["type"].rpartition("/")[2]
    ended = PROBLEMS[slug].state
    assert ended, "a problem with no state refuses a request, and makes no run"
    return {"state": ended, "status": status, "problem": slug, "expires": None}
