"""Writes the envelope. Everything in it but the agent's checked answer is the harness's word."""

import functools
from collections.abc import Mapping, Sequence

import jsonschema_rs

from dd_harness.base.problems import PROBLEMS, problem
from dd_harness.checks.decision import Decision
from dd_harness.conductor.approvals import reviews_of
from dd_harness.conductor.run import Pause, Run
from dd_harness.domain.failure import Failure, Referral
from dd_harness.domain.finding import public_place
from dd_harness.domain.principal import Principal
from dd_harness.domain.usage import usage_of
from dd_harness.ledger.entries import Entry
from dd_harness.ledger.kinds import RESULT, Opening
from dd_harness.ledger.record import Record, answer_in
from dd_sdk.contract import Envelope
from dd_sdk.documents import Json


def of_decision(opening: Opening, run: Run, decision: Decision) -> Json:
    outcome, checks = decision.answer.outcome, _checks(decision)
    if decision.failure:
        remark = None if decision.withheld else outcome.get("statement")
        answer = _failed(opening, decision.failure, remark)
    else:
        answer = {**decision.answer.released, "outcome": {**outcome, "final": True}}
        decided = [review for review in reviews_of(run.entries) if review["stage"] == "result"]
        if decided and outcome["status"] == "referred":
            answer["outcome"]["statement"] = decided[-1]["reason"]
            checks |= _without_statement(checks) if checks.get("claims") else {}
    return _of_run(opening, run, decision, answer, checks)


def _without_statement(checks: Json) -> Json:
    """The agent's statement was for the steward, so its sentences are not released either."""
    kept = [claim for claim in checks["claims"] if claim["place"] != "/outcome/statement"]
    about, given = checks["claims_check"], [claim["verdict"] for claim in kept]
    counts = {verdict: given.count(verdict) for verdict in about["counts"]}
    return {"claims": kept, "claims_check": about | {"counts": counts}}


def of_referral(opening: Opening, run: Run, decision: Decision, referral: Referral) -> Json:
    outcome = {"status": "referred", "final": False, "statement": referral.reason}
    return _of_run(opening, run, decision, {"outcome": outcome}, {"grounding": [], "sources": []})


def of_pause(opening: Opening, run: Run, decision: Decision, pause: Pause) -> Json:
    """`awaits` names the reviews themselves, however deep in other workflows they lie."""
    awaits = [one for s in pause.steps for one in s.envelope.get("awaits", [s.id])]
    outcome = {"status": "referred", "final": False, "statement": pause.statement}
    answer = {"outcome": outcome, "awaits": awaits}
    return _of_run(opening, run, decision, answer, {"grounding": [], "sources": []})


def of_failure(record: Record, failure: Failure) -> Json:
    """For a run that is not under way. What its last referral had established still stands."""
    waits = (answer_in(entry) for entry in record.entries if entry.kind != RESULT)
    referred = [entry.body["envelope"] for entry in waits if entry and entry.body]
    before = referred[-1] if referred else {"checks": {"grounding": [], "sources": []}}
    lasting = "usage", "children", "redactions", "workflow"
    kept = {name: before[name] for name in lasting if name in before}
    said = _failed(record.opening, failure, None) | kept
    return _envelope(record.opening, record.principal, said, before["checks"], record.entries)


def _of_run(opening: Opening, run: Run, decision: Decision, answer: Json, checks: Json) -> Json:
    reply, judged = decision.reply, {"guards": decision.judgements, "rules": decision.rulings}
    more = {
        "usage": usage_of(reply.witnessed) if reply else None,
        "children": list(reply.children) if reply else None,
        "awaits": _waiting(reply.children) if reply and answer["outcome"]["final"] else None,
        "workflow": run.report() if run.report else None,
        "redactions": {where: dict(counts) for where, counts in run.redactions.items() if counts},
    }
    said, who = answer | _given(more), run.case.principal
    return _envelope(opening, who, said, checks | _given(judged), run.entries)


def _waiting(children: Mapping[str, Json]) -> list[str]:
    """The tool calls that were left waiting for a steward, however far below.

    Only a final envelope names them. Until then, the review that matters is the run's own.
    """
    below = (
        envelope.get("awaits", ()) if envelope["outcome"]["final"] else [name]
        for name, envelope in children.items()
    )
    return list(dict.fromkeys(name for names in below for name in names))


def _failed(opening: Opening, failure: Failure, remark: str | None) -> Json:
    outcome = {"status": "failed", "final": True, "statement": remark or failure.detail}
    idempotent = "idempotent" in opening
    why = problem(failure.slug, failure.detail, acted=failure.acted, idempotent=idempotent)
    if failure.instead:
        why["instead"] = failure.instead
    elif basis := PROBLEMS[failure.slug].terminal_basis:
        why["terminal_basis"] = basis
    return {"outcome": outcome, "problem": why}


def _checks(decision: Decision) -> Json:
    records, verdicts = decision.answer.records, decision.answer.verdicts
    if not decision.withheld:
        grounding = [finding.in_full() for finding in decision.findings]
        checks = {"grounding": grounding, "sources": [record.source_check() for record in records]}
        return checks | (verdicts.checks if verdicts else {})
    spec = decision.case.spec
    declared = spec.emits.keys if spec else frozenset()
    return {
        "grounding": [finding.of_withheld(declared) for finding in decision.findings],
        "sources": [{"place": public_place(r.path, declared), "status": r.status} for r in records],
        **({"claims_check": verdicts.about} if verdicts else {}),
    }


def _envelope(
    opening: Opening, who: Principal, answer: Json, checks: Json, entries: Sequence[Entry]
) -> Json:
    envelope = {
        "invocation_id": opening["invocation_id"],
        "agent_id": opening["request"]["agent_id"],
        "agent_version": opening.get("agent_version"),
        "grounding_mode": opening.get("grounding_mode"),
        **answer,
        "checks": checks,
        "acting_for": who.acting_for(),
        "policy_bundle_ref": opening["policy_bundle_ref"],
        "policy_digest": opening["policy_digest"],
        **_given({"release": opening.get("release")}),
        "telemetry": {"trace_id": opening["trace_id"]},
        **_given({"parent_invocation_id": opening.get("parent"), "reviews": reviews_of(entries)}),
    }
    if not _fits_schema(envelope):
        Envelope.model_validate(envelope)
    return envelope


def _fits_schema(envelope: Json) -> bool:
    """The model's own schema, which takes a fifth of the time: it builds nothing."""
    try:
        return _schema().is_valid(envelope)
    except ValueError:  # a value that is not JSON
        return False


@functools.cache
def _schema() -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(Envelope.model_json_schema())


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}
