"""Steps 4 to 6 for one reply: what may be released, and why."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dd_harness.base.values import immutable
from dd_harness.checks.citations import (
    SourceCheck,
    check_sources,
    identifiers_exist,
    look_up,
    mentions_in_account,
    mentions_in_output,
    quotes_occur,
    watched,
)
from dd_harness.checks.grounding import Account, lint, read_account
from dd_harness.domain.answer import Output, all_text, answer_text, this_turn
from dd_harness.domain.card import Card, Spec
from dd_harness.domain.case import Case, Failure
from dd_harness.domain.events import PAUSED
from dd_harness.domain.finding import Finding
from dd_harness.sources.library import Sources
from dd_sdk.documents import Json

MAX_FINDINGS = 100
_ON_EXACT_TEXT = frozenset({"E1", "R2", "D2", "Q1"})
"""Rules that a redaction breaks, and that no later change of profile or pin can."""


@immutable
class Reply:
    """What came of step 3."""

    output: Output
    failure: Failure | None = None
    witnessed: Sequence[Json] = ()
    """The spans that the harness wrote itself while it served the run's grant."""
    children: Mapping[str, Json] = field(default_factory=dict)
    checked: Json | None = None
    """Of a held reply that the privacy gate may have changed: the answer that passed before."""


@dataclass
class Verdict:
    failure: Failure | None = None
    outcome: Json = field(default_factory=dict)
    payload: Json | None = None
    evidence: list[Json] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    sources: list[SourceCheck] = field(default_factory=list)
    claimed: list[Json] = field(default_factory=list)
    """The agent's own spans."""
    cited: set[str] = field(default_factory=set)
    """The ids of the pinned records that the answer names."""
    withheld: bool = False
    """The agent said something that the caller may not see."""
    turn: Output | None = None
    """All that a plain agent said in this turn. It is released, though not all of it is payload."""

    @property
    def answer(self) -> Json:
        payload = {} if self.payload is None else {"payload": self.payload}
        return {"outcome": self.outcome, **payload, "evidence": self.evidence}

    @property
    def all_said(self) -> Json:
        """The answer with what is released beside it, as rules and the assessor must judge it."""
        if self.payload is None or self.turn is None:
            return self.answer
        payload = {**self.payload, "message_text": all_text(self.turn)}
        if others := [p for m in self.turn.history for p in m["parts"] if "text" not in p]:
            payload["parts"] = [*payload.get("parts", ()), *others]
        return {**self.answer, "payload": payload}

    def withholding(self, failure: Failure | None) -> "Verdict":
        return replace(self, failure=failure, withheld=True) if failure else self


def holds_output(case: Case, sources: Sources) -> bool:
    """Whether the agent's text must wait for a check."""
    if not isinstance(case.card, Card) or case.card.spec:
        return True
    terms = case.terms
    if terms.model_call == "required" or terms.review_results or case.profile.privacy.stored:
        return True
    if "enforce" in {g.mode for g in case.guards("output")} | {r.mode for r in case.result_rules()}:
        return True
    return case.terms.identifiers == "enforce" and bool(watched(case, sources))


def judge(case: Case, reply: Reply, sources: Sources) -> Verdict:
    if reply.failure:
        return Verdict(reply.failure, withheld=True)
    spec = case.spec
    verdict = _of_contract(case, spec, reply, sources) if spec else _of_plain(case, reply, sources)
    verdict.findings += _model_was_called(case, reply, verdict)
    verdict.findings.sort(key=lambda finding: finding.warning)
    del verdict.findings[MAX_FINDINGS:]
    if broken := sorted({finding.rule for finding in verdict.findings if not finding.warning}):
        detail = f"the answer was withheld because it breaks {', '.join(broken)}"
        verdict.failure, verdict.withheld = Failure("grounding-violation", detail, acted=True), True
    return verdict


def _of_contract(case: Case, spec: Spec, reply: Reply, sources: Sources) -> Verdict:
    account = _gave_up(reply.output.state) or read_account(
        case, spec, reply.output, reply.witnessed, reply.children
    )
    if isinstance(account, Failure):
        return Verdict(account, withheld=True)
    copies = look_up(account, sources)
    findings = [*lint(account), *quotes_occur(account, copies)]  # step 4
    misfit = _misfit(account)  # step 6
    evidence = [item.evidence_item() for item in account.evidence]
    if reply.checked:
        findings = [finding for finding in findings if finding.rule not in _ON_EXACT_TEXT]
        misfit, evidence = None, reply.checked["evidence"]
    checks, unpinned = check_sources(account, copies, findings)  # step 5
    mentions = mentions_in_account(account, checks, copies, sources)
    findings += [*unpinned, *identifiers_exist(case, mentions)]
    return Verdict(
        failure=misfit or _gave_up(account.outcome["status"]),
        outcome=account.outcome,
        payload=account.payload,
        evidence=evidence,
        findings=findings,
        sources=checks,
        claimed=[span.stored() for span in account.spans if not span.witnessed],
        cited={check.cited.source_id for check in checks},
        withheld=misfit is not None,
    )


def _of_plain(case: Case, reply: Reply, sources: Sources) -> Verdict:
    output = reply.output
    mentions = mentions_in_output(case, output, sources)
    turn = this_turn(output, case.earlier_artifacts)
    payload: Json = {"schema_class": "Message", "message_text": answer_text(turn)}
    if others := [part for part in turn.parts if "text" not in part]:
        payload["parts"] = others
    return Verdict(
        failure=_gave_up(output.state),
        outcome={"status": "suspended" if output.state in PAUSED else "succeeded"},
        payload=payload,
        findings=list(identifiers_exist(case, mentions)),
        cited={mention.identifier for mention in mentions if mention.snapshot_ref},
        turn=turn,
    )


def _model_was_called(case: Case, reply: Reply, verdict: Verdict) -> Iterator[Finding]:
    """M1: an answer keeps to the profile's `model_call`. The grant enforces the rest of it."""
    if verdict.outcome.get("status") != "succeeded" or verdict.failure:
        return
    chats = [span["attributes"] for span in reply.witnessed if span["name"] == "chat"]
    answered = any("error.type" not in chat for chat in chats)
    if case.terms.model_call == "required" and not answered:
        cause = "no model answered through the grant, and the profile requires one"
        yield Finding("M1", ("spans",), cause, "call a model through the grant, or abstain")
    if case.terms.model_call == "none" and any(span["name"] == "chat" for span in verdict.claimed):
        yield Finding("M1", ("spans",), "a model was called", "the profile allows this agent none")
    if case.terms.model_call == "hybrid" and not answered:
        verdict.outcome["degraded"] = True


def _gave_up(state: str) -> Failure | None:
    if state == "canceled":
        return Failure("run-cancelled", "the agent cancelled its task", acted=True)
    if state in ("failed", "rejected"):
        return Failure("agent-error", f"the agent ended its task as {state}", acted=True)
    return None


def _misfit(account: Account) -> Failure | None:
    """The payload against the schema that the agent declared for it."""
    emits, payload = account.spec.emits, account.payload or {}
    schema = emits.of(payload)
    if not schema or not (faults := schema.faults(payload)):
        return None
    places = "; ".join(f"{f.pointer('/payload', emits.keys)} ({f.keyword})" for f in faults)
    found = {fault.pointer("/payload"): fault.message for fault in faults}
    detail = f"the payload breaks the agent's own schema at {places}"
    return Failure("agent-error", detail, acted=True, found=found)
