"""Step 6: the envelope. Everything in it but the agent's checked answer is the harness's word."""

from dd_harness.agents.cards import Card
from dd_harness.case import Case, Failure, Referral
from dd_harness.grounding.findings import public_place
from dd_harness.grounding.verdict import Verdict
from dd_harness.identity.principal import Principal
from dd_harness.problems import problem
from dd_harness.runs.run import Run
from dd_sdk.contract import Envelope
from dd_sdk.documents import Json


def of_verdict(opening: Json, run: Run, verdict: Verdict, usage: Json | None) -> Json:
    checks = _checks(run.case, verdict)
    more: Json = {"usage": usage} if usage else {}
    if run.judgements:
        checks["guards"] = run.judgements
    if run.children:
        more["children"] = list(run.children)
    if verdict.failure:
        remark = None if verdict.withheld else verdict.outcome.get("statement")
        return _envelope(opening, _failed(verdict.failure, remark) | more, checks)
    answer: Json = {"outcome": {**verdict.outcome, "final": True}}
    if verdict.payload is not None:
        answer["payload"] = verdict.payload
    return _envelope(opening, {**answer, "evidence": verdict.evidence, **more}, checks)


def of_failure(opening: Json, failure: Failure) -> Json:
    return _envelope(opening, _failed(failure, None), None)


def of_referral(opening: Json, referral: Referral) -> Json:
    outcome = {"status": "referred", "final": False, "statement": referral.reason}
    return _envelope(opening, {"outcome": outcome}, None)


def _failed(failure: Failure, remark: str | None) -> Json:
    outcome = {"status": "failed", "final": True, "statement": remark or failure.detail}
    return {
        "outcome": outcome,
        "problem": problem(failure.slug, failure.detail, acted=failure.acted),
    }


def _checks(case: Case, verdict: Verdict) -> Json:
    if not verdict.withheld:
        grounding = [finding.in_full() for finding in verdict.findings]
        return {"grounding": grounding, "sources": [c.in_full() for c in verdict.sources]}
    spec = case.card.spec if isinstance(case.card, Card) else None
    declared = spec.emits.keys if spec else frozenset()
    return {
        "grounding": [finding.of_withheld(declared) for finding in verdict.findings],
        "sources": [
            {"place": public_place(check.cited.path, declared), "status": check.status}
            for check in verdict.sources
        ],
    }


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
    if "parent" in opening:
        envelope["parent_invocation_id"] = opening["parent"]
    Envelope.model_validate(envelope)
    return envelope
