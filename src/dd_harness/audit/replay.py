"""Judges stored runs again and compares the decisions. It calls nobody and writes nothing."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import SecretStr

from dd_harness.base.errors import HarnessError
from dd_harness.base.room import aside, weigh
from dd_harness.checks.case import Case, Standing
from dd_harness.checks.claims import Pair
from dd_harness.checks.decision import Answer, Decision
from dd_harness.checks.policy import admit_request
from dd_harness.checks.redaction import screen_request
from dd_harness.conductor.opening import own_messages
from dd_harness.conductor.pipeline import decide
from dd_harness.conductor.recorder import document_key, reply_in
from dd_harness.domain.answer import Reply, text_of
from dd_harness.domain.card import Card
from dd_harness.domain.failure import Failure, Referral
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import GuardStage, Profile
from dd_harness.domain.request import Request
from dd_harness.ledger.kinds import (
    DOCUMENT,
    INTENT,
    PAUSE,
    REFERRAL,
    Ending,
    Judged,
    Opening,
    Review,
)
from dd_harness.ledger.manifests import ReleaseFiles
from dd_harness.ledger.record import WORKING, Record, answer_in, opening_in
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
class Outcome:
    outcome: str
    """A problem's slug, the status of a released answer, `admitted`, `referred-request` or
    `referred-result`."""
    why: str = ""
    rules: list[Json] = field(default_factory=list)
    findings: list[Json] = field(default_factory=list)
    sources: list[Json] = field(default_factory=list)
    payload_hash: str | None = None
    """Of what is released."""
    claims: dict[str, int] | None = None
    """The count of each verdict. `None` where the claim checks did not run."""


def as_recorded(attempt: "_Attempt") -> Outcome:
    if attempt.ending is None:
        return Outcome(ADMITTED)
    envelope = attempt.ending["envelope"]
    checks, withheld = envelope["checks"], attempt.ending.get("withheld")
    if review := attempt.review:
        outcome, why = f"referred-{review['stage']}", review["reason"]
    elif problem := envelope.get("problem"):
        outcome, why = problem["type"].rpartition("/")[2], problem["detail"]
    else:
        outcome, why = envelope["outcome"]["status"], ""
    return Outcome(
        outcome,
        why,
        checks.get("rules", []),
        withheld["findings"] if withheld else checks["grounding"],
        withheld["sources"] if withheld else checks["sources"],
        _hash(envelope.get("payload")),
        _counts(checks.get("claims_check") or attempt.held.get("claims_check")),
    )


def _counts(claims_check: Json | None) -> dict[str, int] | None:
    return dict(claims_check.get("counts", {})) if claims_check else None


def as_decided(decision: Decision) -> Outcome:
    answer, stop = decision.answer, decision.referral or decision.failure
    if isinstance(stop, Referral):
        outcome, why = f"referred-{stop.stage}", stop.reason
    else:
        outcome, why = (stop.slug, stop.detail) if stop else (answer.outcome["status"], "")
    findings = [finding.in_full() for finding in decision.findings]
    sources = [record.source_check() for record in answer.records]
    payload_hash = None if stop else _hash(answer.payload)
    counts = _counts(answer.verdicts.about if answer.verdicts else None)
    return Outcome(outcome, why, decision.rulings, findings, sources, payload_hash, counts)


def differences(recorded: Outcome, replayed: Outcome, *, exact: bool = True) -> list[str]:
    """Each way in which they disagree; without `exact`, only in the outcome. Wording is ignored."""
    # Older releases checked no claims, and a steward's words replace those of an agent that refers.
    if recorded.claims is None or recorded.outcome in (*_FROM_OUTSIDE, "referred"):
        replayed = replace(replayed, claims=recorded.claims)
    before, after = _verdicts(recorded), _verdicts(replayed)
    return [
        f"{what}: was {before[what] or 'none'}, is now {after[what] or 'none'}"
        for what in (before if exact else ["outcome"])
        if before[what] != after[what]
    ]


def _verdicts(decision: Outcome) -> dict[str, str]:
    sources = as_compared(decision.sources, decision.findings)
    return {
        "outcome": decision.outcome,
        "rules": ", ".join(f"{r['rule']} {r['decision']}" for r in decision.rules),
        "findings": ", ".join(sorted(f"{f['rule']} at {f['place']}" for f in decision.findings)),
        "sources": ", ".join(f"{s['source_id']} {s['status']}" for s in sources),
        "payload": decision.payload_hash or "",
        "claims": ", ".join(f"{n} {v}" for v, n in sorted((decision.claims or {}).items()) if n),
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
    recorded: Outcome | None = None
    replayed: Outcome | None = None
    differences: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was taken as recorded, or why the run cannot be replayed."""


class _Unreplayable(Exception):
    """The ledger, or this machine, lacks something that the checks need."""


@dataclass
class _Attempt:
    """One pass through the steps. A run has another after each approval or recovery."""

    opening: Opening
    called: bool = False
    ending: Ending | None = None
    """`None` where the attempt was cut off."""
    review: Review | None = None
    held: Json = field(default_factory=dict)
    """The answer that it left for a steward."""
    judged: Judged | None = None
    """What the claims model said of its answer, which an earlier attempt may have got."""

    def checks(self, name: str) -> list[Json]:
        return list(self.ending["envelope"]["checks"].get(name, ())) if self.ending else []

    def redacted(self, where: str) -> bool:
        return self.ending is not None and where in self.ending["envelope"].get("redactions", {})


class _NoAnswer(Exception):
    """The call is admitted, but the attempt has no answer to go on with."""


class _Recorded:
    """The pipeline's effects, as one attempt recorded them."""

    def __init__(
        self,
        case: Case,
        attempt: _Attempt,
        recorded: Outcome,
        reply: Reply | None,
        notes: list[str],
    ) -> None:
        self.held = None if attempt.called else reply
        self._case = case
        self._attempt = attempt
        self._reply = reply
        self._notes = notes
        self._recorded = recorded

    def timing(self, step: str) -> AbstractContextManager[None]:
        return nullcontext()

    async def spend_exceptions(self, names: Sequence[str]) -> None:
        """The case has only those exceptions that the run could use."""

    async def reserve(self) -> Failure | None:
        if self._attempt.ending is None:
            self._notes.append(
                "an attempt was cut off or paused, so only its admission is replayed"
            )
            raise _NoAnswer
        if self._reply is None and (stopped := self._from_outside()):
            return stopped
        if not self._attempt.called:
            raise _NoAnswer
        return None

    async def ask_guards(self, stage: GuardStage, shown: Json) -> tuple[list[Json], Failure | None]:
        if stage == "output" and (stopped := self._from_outside()):
            return [], stopped
        judged = {j["guard"]: j for j in self._attempt.checks("guards") if j["stage"] == stage}
        judgements = []
        for guard in self._case.guards(stage):
            if guard.mode == "enforce":
                if guard.agent not in judged:
                    raise _Unreplayable(f"the guard {guard.agent!r} never judged its {stage}")
                self._notes.append("guards' judgements are taken as recorded")
                judgements.append(judged[guard.agent] | {"mode": guard.mode})
                if judgements[-1]["status"] != "passed":
                    break
        return judgements, None

    async def call(self, holds_stream: Callable[[], bool]) -> Reply | Failure:
        if self._reply:
            return self._reply
        if self._recorded.outcome == "referred":
            raise _Unreplayable("an evaluation keeps no answer that it would have referred")
        if self._recorded.outcome == "agent-unavailable":  # it timed out waiting for its turn
            return Failure(self._recorded.outcome, self._recorded.why)
        raise _NoAnswer

    @property
    def has_model(self) -> bool:
        return self._attempt.judged is not None

    async def judge(self, pairs: Mapping[str, Pair]) -> tuple[Judged, Failure | None]:
        judged = self._attempt.judged
        assert judged
        if not pairs.keys() <= judged["scores"].keys():
            raise _Unreplayable("the claims model never scored the passages that are now chosen")
        self._notes.append("the claims model's scores are taken as recorded")
        return judged, self._from_outside()

    def _from_outside(self) -> Failure | None:
        if self._recorded.outcome not in _FROM_OUTSIDE:
            return None
        self._notes.append(f"its ending, {self._recorded.outcome}, is taken as recorded")
        return Failure(self._recorded.outcome, self._recorded.why)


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
        done = Replayed(record.id, record.agent_id, record.entries[0].at)
        try:
            if record.erased or record.state == WORKING:
                raise _Unreplayable("it is erased" if record.erased else "it is still under way")
            for attempt in _attempts(record):
                done.recorded = await aside(weigh(attempt.ending), as_recorded, attempt)
                done.replayed = await self._again(attempt, done.recorded, profile, done.notes)
                if attempt.redacted("external"):  # its sentences are not those that were checked
                    done.replayed = replace(done.replayed, claims=done.recorded.claims)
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

    async def _again(
        self, attempt: _Attempt, recorded: Outcome, other: Profile | None, notes: list[str]
    ) -> Outcome:
        """The pipeline, with the record in place of agents and guards."""
        case, ending = await self._case(attempt, other, notes), attempt.ending
        reply = await reply_in(self._store, ending) if ending and "reply" in ending else None
        if reply and case.is_plain and not recorded.sources:  # older releases listed no reads
            reply = replace(
                reply, witnessed=[s for s in reply.witnessed if s["name"] != "retrieval"]
            )
        try:
            decision = await decide(case, _Recorded(case, attempt, recorded, reply, notes), {})
        except _NoAnswer:
            return Outcome(
                ADMITTED, "there is no answer to check", admit_request(case).ruling.noted
            )
        if decision.failure == _NO_CARD:
            if (
                not recorded.outcome.startswith("agent-")
                or recorded.outcome == "agent-not-permitted"
            ):
                return Outcome(ADMITTED, "the agent gave no card then, so no rule was applied")
            notes.append("that the agent gave no card is taken as recorded")
            return recorded
        if decision.reply and ending:
            await self._check_sources_at_hand(decision, attempt.opening["sources_digest"])
            if case.answers_outward and attempt.redacted("external") and not decision.withheld:
                await self._outward(decision, attempt, recorded, notes)
            _join_as_then(decision.answer, ending)
        return await aside(weigh(decision.answer.payload), as_decided, decision)

    async def _outward(
        self, decision: Decision, attempt: _Attempt, recorded: Outcome, notes: list[str]
    ) -> None:
        """The ledger has only what the privacy gate let through to an external parent."""
        own: Profile = await self._document(attempt.opening["policy_digest"], "profile")
        if own.privacy.external != decision.case.profile.privacy.external:
            raise _Unreplayable(_KEPT_OUT)
        if recorded.outcome == "privacy-refused":
            notes.append("the privacy gate's refusal of the answer is taken as recorded")
            decision.stop(Failure(recorded.outcome, recorded.why))

    async def _reply_was_redacted(self, attempt: _Attempt) -> bool:
        """Then the checks read other words than those that are stored, and may well differ."""
        changed = attempt.redacted("external") and "reply" in (attempt.ending or {})
        return changed and await self._answers_outward(attempt.opening)

    async def _answers_outward(self, opening: Opening) -> bool:
        """Whether an external agent delegated the run."""
        if "parent" not in opening or Request(**opening["request"]).guard_s is not None:
            return False
        parent = await Record.load(self._store, opening["parent"])
        if parent is None or parent.erased:
            raise _Unreplayable("the run that delegated it is erased")
        return parent.external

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
        principal = profile.with_roles(Principal.restored(opening["principal"]))
        kind = request.kind(
            has_parent="parent" in opening, in_evaluation=bool(principal.evaluation)
        )
        pinned, _ = await self._document(opening["sources_digest"], "sources")
        terms = profile.terms_of(request.agent_id, request.tool_of)
        return Case(
            invocation_id=opening["invocation_id"],
            at=datetime.fromisoformat(opening["at"]),
            agent_id=request.agent_id,
            input=screened.sent.input,
            principal=principal,
            profile=profile,
            card=await self._document(digest, "card") if digest else _NO_CARD,
            turn=opening["turn"],
            parts=screened.sent.other_parts,
            said=own_messages(opening.get("earlier", {}), request.message),
            earlier_artifacts=opening.get("earlier", {}).get("artifacts", ()),
            lineage=tuple(opening.get("lineage", ())),
            kind=kind,
            tool_of=request.tool_of,
            follows=request.follows,
            is_workflow=bool(attempt.ending and "workflow" in attempt.ending["envelope"]),
            sources=pinned.of_tenant(principal.tenant).only(terms.sources if terms else None),
            answers_outward=bool(profile.privacy.external) and await self._answers_outward(opening),
            standing=standing,
        )

    async def _check_sources_at_hand(self, decision: Decision, digest: str) -> None:
        case, (_, lost) = decision.case, await self._document(digest, "sources")
        tenant, allowed = case.principal.tenant, case.terms.sources
        cited = {record.snapshot_ref for record in decision.answer.records}
        scanned = case.terms.identifiers != "off" and bool(decision.answer.outcome)
        for pin in lost:
            refs = set(pin.snapshot_refs)
            given = (allowed is None or refs & set(allowed)) and tenant in (pin.tenants or [tenant])
            if given and (refs & cited or (scanned and pin.is_watched)):
                ref = pin.snapshot_refs[0]
                raise _Unreplayable(f"the source {ref!r} (sha256 {pin.sha256}) is not at hand")

    async def _document(self, digest: str, what: str) -> Any:
        if digest not in self._held:
            entry = await DOCUMENT.holder(self._store, document_key(digest))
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


def _join_as_then(answer: Answer, ending: Ending) -> None:
    """Older releases gave each piece of a plain agent's text a line. That is the same answer."""
    turn, then = answer.turn, ending["envelope"].get("payload") or {}
    if turn is None or answer.payload is None:
        return
    last = [turn.message] if turn.message else []
    pieces = [text_of(artifact["parts"], "") for artifact in turn.artifacts]
    pieces += [text_of(message["parts"]) for message in (last if turn.parts else turn.history)]
    if then.get("message_text") == (lines := "\n".join(filter(None, pieces))):
        answer.payload["message_text"] = lines


def _attempts(record: Record) -> Iterator[_Attempt]:
    attempt, judged = None, None
    for entry in record.entries:
        if opening := opening_in(entry):
            if attempt:
                yield attempt
            called = entry.kind == INTENT
            attempt = _Attempt(opening, called, judged=None if called else judged)
        answer, referral = answer_in(entry), REFERRAL.of(entry)
        # A rejection or an expiry also writes a result, but takes no steps and so has no spans.
        if attempt and answer and answer.kind != PAUSE and answer.body and "spans" in answer.body:
            attempt.ending = answer.body
            attempt.review = referral.body["review"] if referral and referral.body else None
            attempt.held = (referral.body["held"] or {}) if referral and referral.body else {}
            attempt.judged = judged = answer.body.get("judged", attempt.judged)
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
