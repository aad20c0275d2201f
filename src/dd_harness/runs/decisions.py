"""What was decided about a run, in a form that two judgings of it can be compared in. No I/O."""

from dataclasses import dataclass, field

from dd_harness.case import Failure, Referral
from dd_harness.grounding.pinned import as_compared
from dd_harness.grounding.verdict import Verdict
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
