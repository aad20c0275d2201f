"""Judges stored runs again and compares the decisions. It calls nobody and writes nothing."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import SecretStr

from dd_harness.base.errors import HarnessError
from dd_harness.checks.policy import admit_request, admit_result
from dd_harness.checks.redaction import screen_reply, screen_request
from dd_harness.checks.verdict import Reply, Verdict, judge
from dd_harness.conductor.opening import own_messages
from dd_harness.conductor.recorder import document_key, reply_in
from dd_harness.domain.answer import text_of
from dd_harness.domain.card import Card
from dd_harness.domain.case import Case, Failure, Referral, Standing
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.domain.request import Request
from dd_harness.ledger.manifests import ReleaseFiles
from dd_harness.ledger.record import WORKING, Record
from dd_harness.ledger.store import Reader
from dd_harness.ledger.view import as_compared
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import Pin
from dd_harness.sources.table import Source
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

ADMITTED = "admitted"
"""The outcome of a request that may go on, where nothing more is known."""


@dataclass(frozen=True)
class Decision:
    outcome: str
    """A problem's slug, the status of a released answer, `admitted`, `referred-request` or
    `referred-result`."""
    why: str = ""
    rules: list[Json] = field(default_factory=list)
    findings: list[Json] = field(default_factory=list)
    sources: list[Json] = field(default_factory=list)
    payload_hash: str | None = None
    """Of what is released."""


def as_recorded(ending: Json | None) -> Decision:
    """From the body of a result or a referral."""
    if ending is None:
        return Decision(ADMITTED)
    envelope = ending["envelope"]
    checks, withheld = envelope["checks"], ending.get("withheld", {})
    if review := ending.get("review"):
        outcome, why = f"referred-{review['stage']}", review["reason"]
    elif problem := envelope.get("problem"):
        outcome, why = problem["type"].rpartition("/")[2], problem["detail"]
    else:
        outcome, why = envelope["outcome"]["status"], ""
    return Decision(
        outcome,
        why,
        checks.get("rules", []),
        withheld.get("findings", checks["grounding"]),
        withheld.get("sources", checks["sources"]),
        _hash(envelope.get("payload")),
    )


def of_verdict(stop: Failure | Referral | None, verdict: Verdict, rules: list[Json]) -> Decision:
    if isinstance(stop, Referral):
        outcome, why = f"referred-{stop.stage}", stop.reason
    else:
        outcome, why = (stop.slug, stop.detail) if stop else (verdict.outcome["status"], "")
    findings = [finding.in_full() for finding in verdict.findings]
    sources = [check.in_full() for check in verdict.sources]
    return Decision(
        outcome, why, rules, findings, sources, None if stop else _hash(verdict.payload)
    )


def differences(recorded: Decision, replayed: Decision, *, exact: bool = True) -> list[str]:
    """Each way in which they disagree; without `exact`, only in the outcome. Wording is ignored."""
    before, after = _verdicts(recorded), _verdicts(replayed)
    return [
        f"{what}: was {before[what] or 'none'}, is now {after[what] or 'none'}"
        for what in (before if exact else ["outcome"])
        if before[what] != after[what]
    ]


def _verdicts(decision: Decision) -> dict[str, str]:
    sources = as_compared(decision.sources, decision.findings)
    return {
        "outcome": decision.outcome,
        "rules": ", ".join(f"{r['rule']} {r['decision']}" for r in decision.rules),
        "findings": ", ".join(sorted(f"{f['rule']} at {f['place']}" for f in decision.findings)),
        "sources": ", ".join(f"{s['source_id']} {s['status']}" for s in sources),
        "payload": decision.payload_hash or "",
    }


def _hash(payload: Json | None) -> str | None:
    return None if payload is None else content_hash(payload)


MAX_HELD = 64
"""Stored profiles, cards and sets of pins that are kept open at once."""

_NO_CARD = Failure("agent-unavailable", "the run has no card")
_FROM_OUTSIDE = ("budget-exceeded", "run-cancelled", "run-interrupted")
"""Endings that no check gives."""
_KEPT_OUT = "the privacy gate kept part of what was checked out of the ledger"
_OF_RELEASE = ("release-required", "release-mismatch")
"""Refusals that depend on what was published then, whatever the profile says."""


@dataclass
class Replayed:
    invocation_id: str
    agent_id: str
    started: str
    result: Literal["same", "differs", "unreplayable"] = "same"
    recorded: Decision | None = None
    replayed: Decision | None = None
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was taken as recorded, or why the run cannot be replayed."""


class _Unreplayable(Exception):
    """The ledger, or this machine, lacks something that the checks need."""


@dataclass
class _Attempt:
    """One pass through the steps. A run has another after each approval or recovery."""

    opening: Json
    called: bool = False
    ending: Json | None = None
    """`None` where the attempt was cut off."""

    def checks(self, name: str) -> list[Json]:
        return list(self.ending["envelope"]["checks"].get(name, ())) if self.ending else []

    def redacted(self, where: str) -> bool:
        return self.ending is not None and where in self.ending["envelope"].get("redactions", {})


class Replayer:
    """`at_hand` says where pinned files are now; a run's own pins choose among them by hash."""

    def __init__(
        self,
        store: Reader,
        at_hand: Iterable[Pin],
        runs_dir: Path,
        database_url: SecretStr | None = None,
    ) -> None:
        self._store = store
        self._cache = runs_dir / "cache"
        self._kept = ReleaseFiles(runs_dir, database_url)
        self._files = {pin.sha256: pin.file(self._cache) for pin in at_hand}
        self._held: dict[str, Any] = {}

    async def replay(self, record: Record, profile: Profile | None = None) -> Replayed:
        """Under the run's own profile every verdict must agree; under another, the outcome."""
        done = Replayed(record.id, record.facts["agent"], record.entries[0].at)
        try:
            if record.erased or record.state == WORKING:
                raise _Unreplayable("it is erased" if record.erased else "it is still under way")
            for attempt in _attempts(record):
                done.recorded = as_recorded(attempt.ending)
                done.replayed = await self._again(attempt, profile, done.notes)
                done.differences = differences(done.recorded, done.replayed, exact=not profile)
                if done.differences and await self._reply_was_redacted(attempt):
                    raise _Unreplayable(_KEPT_OUT)
                if done.differences:
                    done.result = "differs"
                    break
        except _Unreplayable as why:
            unknown = replace(done, replayed=None, differences=[])
            return replace(unknown, result="unreplayable", notes=[str(why)])
        return replace(done, notes=list(dict.fromkeys(done.notes)))

    async def _again(self, attempt: _Attempt, other: Profile | None, notes: list[str]) -> Decision:
        """The conductor's steps, with the stored reply in place of the call."""
        case, ending = await self._case(attempt, other, notes), attempt.ending or {}
        recorded, admission = as_recorded(attempt.ending), admit_request(case)
        rules = admission.ruling.noted
        if admission.stop is _NO_CARD:
            if (
                not recorded.outcome.startswith("agent-")
                or recorded.outcome == "agent-not-permitted"
            ):
                return Decision(ADMITTED, "the agent gave no card then, so no rule was applied")
            notes.append("that the agent gave no card is taken as recorded")
            return recorded
        if admission.stop:
            return _decision(case, admission.stop, Verdict(), rules)
        if "reply" not in ending and recorded.outcome in _FROM_OUTSIDE:
            notes.append(f"its ending, {recorded.outcome}, is taken as recorded")
            return replace(recorded, rules=rules)
        if attempt.called and ending and (stop := _guards(case, attempt, "input", notes)):
            return of_verdict(stop, Verdict(), rules)
        if "reply" not in ending:
            if attempt.called and recorded.outcome == "referred":
                raise _Unreplayable("an evaluation keeps no answer that it would have referred")
            if attempt.ending is None:
                notes.append("an attempt was cut off or paused, so only its admission is replayed")
            return Decision(ADMITTED, "there is no answer to check", rules)
        reply = await reply_in(self._store, ending)
        verdict = await self._judged(case, reply, attempt.opening["sources_digest"])
        if not verdict.withheld and case.guards("output"):
            if recorded.outcome in _FROM_OUTSIDE:
                notes.append(f"its ending, {recorded.outcome}, is taken as recorded")
                verdict = verdict.withholding(Failure(recorded.outcome, recorded.why))
            else:
                verdict = verdict.withholding(_guards(case, attempt, "output", notes))
        referral = None
        if not verdict.withheld and verdict.outcome and case.rules_on_results:
            admission = admit_result(case, verdict.all_said)
            rules += admission.ruling.noted
            if isinstance(admission.stop, Referral):
                referral = admission.stop
            else:
                verdict = verdict.withholding(admission.stop)
        outward = case.profile.privacy.external and await self._answers_outward(attempt.opening)
        if outward and not verdict.withheld:
            verdict = await self._outward(case, attempt, reply, verdict, notes)
        policy = case.profile.privacy.stored
        _, verdict = await screen_reply(policy, reply, verdict, case.is_plain, {})
        stop_at = verdict.failure if verdict.withheld else referral or verdict.failure
        return _decision(case, stop_at, _as_joined_then(verdict, ending), rules)

    async def _outward(
        self, case: Case, attempt: _Attempt, reply: Reply, verdict: Verdict, notes: list[str]
    ) -> Verdict:
        """The privacy gate before an external parent. The ledger has only what it let through."""
        policy, recorded = case.profile.privacy.external, as_recorded(attempt.ending)
        if attempt.redacted("external"):
            own: Profile = await self._document(attempt.opening["policy_digest"], "profile")
            if own.privacy.external != policy:
                raise _Unreplayable(_KEPT_OUT)
            if recorded.outcome == "privacy-refused":
                notes.append("the privacy gate's refusal of the answer is taken as recorded")
                return verdict.withholding(Failure(recorded.outcome, recorded.why))
        return (await screen_reply(policy, reply, verdict, case.is_plain, {}, "external"))[1]

    async def _reply_was_redacted(self, attempt: _Attempt) -> bool:
        """Then the checks read other words than those that are stored, and may well differ."""
        changed = attempt.redacted("external") and "reply" in (attempt.ending or {})
        return changed and await self._answers_outward(attempt.opening)

    async def _answers_outward(self, opening: Json) -> bool:
        """Whether an external agent delegated the run."""
        if "parent" not in opening or Request(**opening["request"]).guard_s is not None:
            return False
        parent = await Record.load(self._store, opening["parent"])
        if parent is None or parent.erased:
            raise _Unreplayable("the run that delegated it is erased")
        return "external" in parent.opening

    async def _case(self, attempt: _Attempt, other: Profile | None, notes: list[str]) -> Case:
        opening = attempt.opening
        request = Request(**opening["request"])
        own: Profile = await self._document(opening["policy_digest"], "profile")
        if own.privacy.stored and attempt.ending is None:
            raise _Unreplayable("it was cut off before it said what the privacy gate had kept out")
        if attempt.redacted("stored"):
            raise _Unreplayable(_KEPT_OUT)
        profile, digest = other or own, opening.get("card_digest")
        screened = await screen_request(profile.privacy, request, "external" in opening)
        standing = _standing(attempt, own, profile)
        if standing.circuit_open_until:
            notes.append("the open circuit is taken as recorded")
        if standing.approved or standing.exceptions:
            notes.append("stewards' approvals and exceptions are taken as recorded")
        if standing.refusal and standing.refusal.slug in _OF_RELEASE:
            notes.append("that no release covered the call is taken as recorded")
        else:
            standing = replace(standing, refusal=screened.refusal)
        return Case(
            invocation_id=opening["invocation_id"],
            at=datetime.fromisoformat(opening["at"]),
            agent_id=request.agent_id,
            input=screened.sent.input,
            principal=profile.with_roles(Principal.restored(opening["principal"])),
            profile=profile,
            card=await self._document(digest, "card") if digest else _NO_CARD,
            turn=opening["turn"],
            parts=screened.sent.other_parts,
            said=own_messages(opening.get("earlier", {}), request.message),
            earlier_artifacts=opening.get("earlier", {}).get("artifacts", ()),
            lineage=tuple(opening.get("lineage", ())),
            is_guard=request.guard_s is not None,
            standing=standing,
        )

    async def _judged(self, case: Case, reply: Reply, digest: str) -> Verdict:
        found, lost = await self._document(digest, "sources")
        tenant, allowed = case.principal.tenant, case.terms.sources
        verdict = judge(case, reply, found.of_tenant(tenant).only(allowed))
        cited = {check.cited.snapshot_ref for check in verdict.sources}
        scanned = case.terms.identifiers != "off" and not reply.failure
        for pin in lost:
            refs = set(pin.snapshot_refs)
            given = (allowed is None or refs & set(allowed)) and tenant in (pin.tenants or [tenant])
            if given and (refs & cited or (scanned and pin.id_pattern)):
                ref = pin.snapshot_refs[0]
                raise _Unreplayable(f"the source {ref!r} (sha256 {pin.sha256}) is not at hand")
        return verdict

    async def _document(self, digest: str, what: str) -> Any:
        if digest not in self._held:
            entry = await self._store.holder(document_key(digest))
            if entry is None or entry.body is None or content_hash(entry.body) != digest:
                raise _Unreplayable(f"the ledger lacks its {what}")
            if len(self._held) >= MAX_HELD:
                del self._held[next(iter(self._held))]
            if what == "sources":
                pinned = [pin["sha256"] for pin in entry.body["sources"]]
                await asyncio.to_thread(self._kept.fetch, pinned)
            read: Any = {
                "profile": Profile.model_validate,
                "card": Card.of,
                "sources": self._pinned,
            }
            try:
                self._held[digest] = read[what](entry.body)
            except ValueError:
                raise _Unreplayable(f"this release cannot read its stored {what}") from None
        return self._held[digest]

    def _pinned(self, document: Json) -> tuple[Sources, list[Pin]]:
        """A source's table outlives its pin in the cache. A new one is checked against the hash."""
        found, lost = [], []
        for stored in document["sources"]:
            digest = stored["sha256"]
            places = self._kept.directory / digest, self._cache / f"{digest}.download"
            path = next(filter(Path.is_file, places), self._files.get(digest, places[0]))
            pin = Pin.model_validate(stored | {"path": path})
            with suppress(OSError, HarnessError):
                found.append(Source(pin, self._cache))
                continue
            lost.append(pin)
        return Sources(found), lost


def _decision(
    case: Case, stop: Failure | Referral | None, verdict: Verdict, rules: list[Json]
) -> Decision:
    if isinstance(stop, Referral) and case.principal.evaluation:  # nobody can be asked
        return Decision("referred", stop.reason, rules)
    return of_verdict(stop, verdict, rules)


def _as_joined_then(verdict: Verdict, ending: Json) -> Verdict:
    """Older releases gave each piece of a plain agent's text a line. That is the same answer."""
    turn, then = verdict.turn, ending["envelope"].get("payload") or {}
    if turn is None or verdict.payload is None:
        return verdict
    last = [turn.message] if turn.message else []
    pieces = [text_of(artifact["parts"], "") for artifact in turn.artifacts]
    pieces += [text_of(message["parts"]) for message in (last if turn.parts else turn.history)]
    if then.get("message_text") != (lines := "\n".join(filter(None, pieces))):
        return verdict
    return replace(verdict, payload={**verdict.payload, "message_text": lines})


def _attempts(record: Record) -> Iterator[_Attempt]:
    attempt = None
    for entry in record.entries:
        body = entry.body or {}
        if "run" in body:
            if attempt:
                yield attempt
            attempt = _Attempt(body["run"], called=entry.kind == "intent")
        # A rejection or an expiry also writes a result, but takes no steps and so has no spans.
        if attempt and entry.kind in ("result", "referral") and "spans" in body:
            attempt.ending = body
    if attempt:
        yield attempt


def _standing(attempt: _Attempt, own: Profile, profile: Profile) -> Standing:
    standing = Standing.restored(attempt.opening.get("standing", {}))
    worded = {rule.digest for rule in own.rules}
    # Another run may have taken an exception's last use after this one had begun.
    lost = {
        note["rule"]
        for note in attempt.checks("rules")
        if note["mode"] == "enforce" and "exception" not in note
    }
    kept = {r.id for r in profile.rules if r.exceptions and r.digest in worded} - lost
    circuit = profile.denial_circuit.enabled is not False
    return replace(
        standing,
        exceptions={rule: name for rule, name in standing.exceptions.items() if rule in kept},
        circuit_open_until=standing.circuit_open_until if circuit else None,
    )


def _guards(case: Case, attempt: _Attempt, stage: str, notes: list[str]) -> Failure | None:
    judged = {j["guard"]: j["status"] for j in attempt.checks("guards") if j["stage"] == stage}
    for guard in case.guards(stage):
        if guard.mode == "observe":
            continue
        if guard.agent not in judged:
            raise _Unreplayable(f"the guard {guard.agent!r} never judged its {stage}")
        notes.append("guards' judgements are taken as recorded")
        if (status := judged[guard.agent]) != "passed":
            slug = "policy-denied" if status == "objected" else "agent-unavailable"
            return Failure(slug, f"the guard {guard.agent!r} did not pass the {stage}")
    return None
