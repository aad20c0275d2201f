"""Step 7, and every other entry that a run writes. docs/ledger.md lists the kinds."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from dd_harness.agents.cards import Card
from dd_harness.agents.events import PAUSED
from dd_harness.agents.output import Output
from dd_harness.background import Background
from dd_harness.case import Failure, Referral
from dd_harness.clock import now, stamp
from dd_harness.grounding.verdict import Reply, Verdict, holds_output
from dd_harness.models.usage import usage_of
from dd_harness.problems import PROBLEMS
from dd_harness.runs import envelopes
from dd_harness.runs.placing import turn_key
from dd_harness.runs.record import WAITING, WORKING, Record
from dd_harness.runs.run import Live, Run
from dd_harness.runs.view import citing, context_of, owner_of, tenant_of
from dd_harness.store.entries import Draft
from dd_harness.store.protocol import Conflict, Store
from dd_sdk.documents import Json

_TYPED_ERRORS = frozenset({*range(-32009, -32000), -32602})


class Recorder:
    def __init__(self, store: Store, live: Live) -> None:
        self._store = store
        self._live = live
        self._noting = Background()
        self._kept: set[str] = set()

    async def intent(self, run: Run, grant_digest: str | None) -> None:
        facts = {"state": WORKING, "status": None, "expires": None}
        await self._append(run, "intent", facts, {"run": _opening(run), "grant": grant_digest})
        self._live.publish(run.place.task_id, run.began(), run)

    async def note(self, run: Run, kind: str, facts: Json, body: Json) -> None:
        """An entry in the course of a call. It is written even if its writer is interrupted."""
        await asyncio.shield(self._noting.spawn(self._append(run, kind, facts, body)))

    def scoped_key(self, run: Run, key: object) -> str:
        """An idempotency key that has a meaning only within one run."""
        return self._store.keys.pseudonym("scoped", run.id, str(key))

    async def late(self, run: Run, output: Output) -> None:
        await self._store.append(Draft("late", run.id, {}, {"reply": output.stored()}))

    async def referral(self, run: Run, referral: Referral) -> Record:
        opening = _opening(run)
        facts = {"state": WAITING, "status": "referred", "expires": stamp(referral.expires)}
        envelope = envelopes.of_referral(opening, referral)
        body = {"run": opening, "envelope": envelope, "spans": run.trace.spans}
        return await self._answer(run, "referral", facts, body)

    async def result(self, run: Run, reply: Reply | None, verdict: Verdict) -> Record:
        """`reply` is `None` where the agent was not called."""
        opening = Record(run.entries).opening if reply else _opening(run)
        envelope = envelopes.of_verdict(
            opening, run, verdict, usage_of(reply.witnessed) if reply else None
        )
        spans = [*run.trace.spans, *(reply.witnessed if reply else ()), *verdict.claimed]
        body: Json = {"envelope": envelope, "spans": spans}
        body |= _of_reply(run, reply, verdict) if reply else {"run": opening}
        if verdict.withheld or (verdict.failure and verdict.failure.found):
            body["withheld"] = {
                "findings": [finding.in_full() for finding in verdict.findings],
                "sources": [check.in_full() for check in verdict.sources],
                "found": verdict.failure.found if verdict.failure else None,
            }
        facts = _ending(envelope)
        if reply and (body.get("released") == "reply" and not reply.failure):
            facts["state"] = reply.output.state
        if facts["state"] in PAUSED:
            facts["expires"] = stamp(now() + timedelta(seconds=run.case.profile.paused_expires_s))
        if verdict.cited:
            facts["tags"] = sorted(citing(self._store.keys, cited) for cited in verdict.cited)
        return await self._answer(run, "result", facts, body)

    async def settle(self, record: Record, failure: Failure) -> Record:
        """End a run that is not under way. Raises `Conflict` if it has moved on."""
        envelope = envelopes.of_failure(record.opening, failure)
        return await self._continue(record, "result", _ending(envelope), {"envelope": envelope})

    async def close(self, record: Record, detail: str) -> Record:
        """End a paused task without another turn. Raises `Conflict` if it has had one."""
        facts = {"state": "canceled", "expires": None, "keys": [turn_key(record.id)]}
        return await self._continue(record, "closed", facts, {"detail": detail})

    async def _continue(self, record: Record, kind: str, facts: Json, body: Json) -> Record:
        entry = await self._store.append(Draft(kind, record.id, facts, body), expect=record.version)
        record = Record([*record.entries, entry])
        self._live.publish(record.facts["task"], record)
        return record

    async def _answer(self, run: Run, kind: str, facts: Json, body: Json) -> Record:
        await self._append(run, kind, facts, body)
        record = Record(run.entries)
        if run.parent and not run.case.is_guard:
            run.parent.children[run.id] = body["envelope"]
        self._live.publish(run.place.task_id, record, run)
        return record

    async def _append(self, run: Run, kind: str, facts: Json, body: Json) -> None:
        if "run" in body:
            await self._keep_configuration(run)
        if not run.entries:
            facts = self._first_facts(run) | facts
        draft = Draft(kind, run.id, facts, body)
        async with run.writing:
            run.entries.append(await self._store.append(draft, expect=len(run.entries)))

    def _first_facts(self, run: Run) -> Json:
        keys, principal, place = self._store.keys, run.case.principal, run.place
        facts = {
            "tenant": tenant_of(keys, principal),
            "owner": owner_of(keys, principal),
            "agent": run.case.agent_id,
            "task": place.task_id,
            "context": context_of(keys, place.context_id),
            "parent": run.parent.id if run.parent else None,
            "previous": place.previous,
            "keys": list(place.keys),
        }
        return {name: value for name, value in facts.items() if value}

    async def _keep_configuration(self, run: Run) -> None:
        """Store the profile, the pins and the card once each, under their digests."""
        for what, held in (
            ("profile", run.case.profile),
            ("sources", run.snapshot.sources),
            ("card", run.case.card),
        ):
            if isinstance(held, Failure) or held.digest in self._kept:
                continue
            facts = {"what": what, "keys": [document_key(held.digest)]}
            with suppress(Conflict):
                await self._store.append(Draft("document", None, facts, held.document))
            self._kept.add(held.digest)


def document_key(digest: str) -> str:
    return f"document:{digest}"


def _opening(run: Run) -> Json:
    case, place = run.case, run.place
    opening = {
        "invocation_id": run.id,
        "at": stamp(case.at),
        "request": run.request.stored(),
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
    if run.parent:
        opening |= {"parent": run.parent.id, "lineage": list(case.lineage)}
    if run.trace.parent_span_id:
        opening["parent_span_id"] = run.trace.parent_span_id
    if place.earlier:
        opening["earlier"] = place.earlier
    if isinstance(case.card, Card):
        opening |= {"card_digest": case.card.digest, "agent_version": case.card.version}
        if case.card.spec:
            opening["grounding_mode"] = case.card.spec.grounding_mode
    return opening


def _ending(envelope: Json) -> Json:
    status = envelope["outcome"]["status"]
    if status != "failed":
        state = "input-required" if status == "suspended" else "completed"
        return {"state": state, "status": status, "expires": None}
    slug = envelope["problem"]["type"].rpartition("/")[2]
    return {"state": PROBLEMS[slug].state, "status": status, "problem": slug, "expires": None}


def _of_reply(run: Run, reply: Reply, verdict: Verdict) -> Json:
    """The agent's reply, and what the caller gets of it: the `envelope`, the `reply` or nothing."""
    plain = isinstance(run.case.card, Card) and run.case.card.spec is None
    body: Json = {"reply": reply.output.stored()}
    if reply.failure:
        body["failure"] = vars(reply.failure)
    if reply.children:
        body["children"] = list(reply.children)
    if run.shown_content or not verdict.withheld:
        body["released"] = "reply" if plain else "envelope"
    found = (reply.failure and reply.failure.found) or {}
    if plain and found.get("code") in _TYPED_ERRORS:
        held = holds_output(run.case, run.sources)
        body["agent_error"] = {"code": found["code"], "message": None if held else found["message"]}
    return body
