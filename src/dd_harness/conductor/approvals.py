"""What a run's own entries say of its reviews. No I/O."""

from collections.abc import Sequence

from dd_harness.checks.case import Case
from dd_harness.domain.card import Card
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.domain.request import Request
from dd_harness.ledger.entries import Entry
from dd_harness.ledger.record import Record
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


def governing(profile: Profile, agent: str, principal: Principal) -> Json:
    """The parts of a profile that shape one call, by the words that a steward is told.

    What can only stop the call, such as a budget, is applied after the approval in any case.
    """
    terms = profile.agents.get(agent)
    rules = (r for r in profile.rules if r.mode == "enforce" and r.covers(r.on, agent))
    return {
        "the agent's terms": terms and terms.model_dump(mode="json", exclude_defaults=True),
        "the need for approval": terms and terms.action_class in profile.actions_requiring_approval,
        "the rules for this agent": [rule.digest for rule in rules],
        "the privacy policy": profile.document.get("privacy"),
        "the depth of delegation": profile.max_delegation_depth,
        "the requester's roles": sorted(profile.with_roles(principal).roles),
    }


def binding(case: Case, request: Request) -> Json:
    """What an approval is of."""
    version = case.card.version if isinstance(case.card, Card) else None
    bound = bound_to(case.profile, case.agent_id, case.principal)
    return {"request_digest": request.digest(), "agent_version": version, **bound}


def bound_to(profile: Profile, agent: str, principal: Principal) -> Json:
    terms = content_hash(governing(profile, agent, principal))
    return {"policy_digest": profile.digest, "terms_digest": terms}


def lapsed(then: Json, now: Json) -> list[str]:
    """What differs between two bindings of one run, whose request cannot change.

    An early ledger has no `terms_digest`, and there the whole profile is bound.
    """
    part = "terms_digest" if "terms_digest" in then and "terms_digest" in now else "policy_digest"
    compared = {"agent_version": "agent_version", "policy_digest": part}
    return [name for name, key in compared.items() if then[key] != now[key]]


def last_referral(record: Record) -> Entry | None:
    return next(reversed(record.of_kind("referral")), None)


def unspent_decision(record: Record) -> Entry | None:
    """The decision that the run has yet to act on. Whatever the run writes next spends it."""
    last = record.entries[-1]
    return last if last.kind == "decision" else None


def approved_stages(record: Record, bound: Json) -> tuple[str, ...]:
    decision = unspent_decision(record)
    said = (decision.body if decision else None) or {}
    if said.get("decision") != "approve":
        return ()
    holds = not lapsed(said["binds"], bound)
    if said["stage"] == "request":
        return ("request",) if holds else ()
    # The agent has answered already, so the request is past asking about.
    return ("request", "result") if holds else ("request",)


def reviews_of(entries: Sequence[Entry]) -> list[Json]:
    """The decisions, as an envelope names them."""
    return [entry.body for entry in entries if entry.kind == "decision" and entry.body]
