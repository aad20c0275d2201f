"""Step 6: the envelope. Everything in it but the agent's checked answer is the harness's word."""

from dd_harness.agents.cards import Card
from dd_harness.case import Case, Failure, Referral
from dd_harness.grounding.findings import public_place
from dd_harness.grounding.verdict import Verdict
from dd_harness.identity.principal import Principal
from dd_harness.problems import problem
from dd_sdk.contract import Envelope
from dd_sdk.documents import Json


def of_verdict(opening: Json, case: Case, verdict: Verdict) -> Json:
    if not verdict.withheld:
        grounding = [finding.in_full() for finding in verdict.findings]
        checks = {"grounding": grounding, "sources": [c.in_full() for c in verdict.sources]}
    else:
        spec = case.card.spec if isinstance(case.card, Card) else None
        declared = spec.emits.keys if spec else frozenset()
        checks = {
            "grounding": [finding.of_withheld(declared) for finding in verdict.findings],
            "sources": [
                {"place": public_place(check.cited.path, declared), "status": check.status}
                for check in verdict.sources
            ],
        }
    if verdict.failure:
        remark = None if verdict.withheld else verdict.outcome.get("statement")
        return of_failure(opening, verdict.failure, checks, remark)
    answer: Json = {"outcome": {**verdict.outcome, "final": True}}
    if verdict.payload is not None:
        answer["payload"] = verdict.payload
    return _envelope(opening, {**answer, "evidence": verdict.evidence}, checks)


def of_failure(
    opening: Json, failure: Failure, checks: Json | None = None, remark: str | None = None
) -> Json:
    outcome = {"status": "failed", "final": True, "statement": remark or failure.detail}
    why = problem(failure.slug, failure.detail, acted=failure.acted)
    return _envelope(opening, {"outcome": outcome, "problem": why}, checks)


def of_referral(opening: Json, referral: Referral) -> Json:
    outcome = {"status": "referred", "final": False, "statement": referral.reason}
    return _envelope(opening, {"outcome": outcome}, None)


def _envelope(opening: Json, answer: Json, checks: Json | None) -> Json:
    envelope = {
        "invocation_id": opening["invocation_id"],
        "agent_id": opening["request"]["agent_id"],
        "agent_version": opening.get("agent_version"),
        "grounding_mode": opening.get("grounding_mode"),
        **answer,
        "checks": checks or {"grounding": [], "sources": []},
        "acting_for": Principal.restored(opening["principal"]).acting_for(),
        "policy_bundle_ref": opening["policy_bundle_ref"],
        "policy_digest": opening["policy_digest"],
        "telemetry": {"trace_id": opening["trace_id"]},
    }
    Envelope.model_validate(envelope)
    return envelope
