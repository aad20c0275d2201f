"""What a run's own entries say of its reviews. No I/O."""

from collections.abc import Sequence
from typing import Literal

from dd_harness.base.room import aside
from dd_harness.checks.case import Case
from dd_harness.domain.card import Card
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.domain.request import Request
from dd_harness.ledger.entries import Entry
from dd_harness.ledger.kinds import DECISION, Binding, DecisionBody, DecisionFacts, Review
from dd_harness.ledger.record import Record
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


def governing(profile: Profile, agent: str, principal: Principal, tool_of: str | None) -> Json:
    """The parts of a profile that shape one call, by the words that a steward is told.

    What can only stop the call, such as a budget, is applied after the approval in any case.
    """
    terms = profile.terms_of(agent, tool_of)
    rules = (r for r in profile.rules if r.mode == "enforce" and r.covers(r.on, agent))
    return {
        "the agent's terms": terms and terms.model_dump(mode="json", exclude_defaults=True),
        "the need for approval": terms and terms.action_class in profile.actions_requiring_approval,
        "the rules for this agent": [rule.digest for rule in rules],
        "the privacy policy": profile.document.get("privacy"),
        "the depth of delegation": profile.max_delegation_depth,
        "the requester's roles": sorted(profile.with_roles(principal).roles),
    }


async def binding(case: Case, request: Request) -> Binding:
    """What an approval is of."""
    version = case.card.version if isinstance(case.card, Card) else None
    digest = await aside(request.size, request.digest)
    return bound_to(digest, version, case.profile, case.agent_id, case.principal, case.tool_of)


def bound_to(
    request_digest: str,
    version: str | None,
    profile: Profile,
    agent: str,
    principal: Principal,
    tool_of: str | None,
) -> Binding:
    return {
        "request_digest": request_digest,
        "agent_version": version,
        "policy_digest": profile.digest,
        "terms_digest": content_hash(governing(profile, agent, principal, tool_of)),
    }


def lapsed(then: Binding, now: Binding) -> list[str]:
    """What differs between two bindings of one run, whose request cannot change.

    An early ledger has no `terms_digest`, and there the whole profile is bound.
    """
    changed = ["agent_version"] if then["agent_version"] != now["agent_version"] else []
    by_terms = "terms_digest" in then and "terms_digest" in now
    part: Literal["terms_digest", "policy_digest"] = "terms_digest" if by_terms else "policy_digest"
    return [*changed, "policy_digest"] if then[part] != now[part] else changed


def pending_review(record: Record) -> Review:
    assert record.review, "only a run that waits for a steward has one"
    return record.review


def holds_reply(record: Record) -> bool:
    """Whether the run's newest referral is of an answer, so that the agent is not asked again."""
    referral = record.referral
    return bool(referral and referral.body and "reply" in referral.body)


def unspent_decision(record: Record) -> Entry[DecisionFacts, DecisionBody] | None:
    """The decision that the run has yet to act on. Whatever the run writes next spends it."""
    return DECISION.of(record.entries[-1])


def approved_stages(record: Record, bound: Binding) -> tuple[str, ...]:
    decision = unspent_decision(record)
    said = decision.body if decision else None
    if not said or said["decision"] != "approve":
        return ()
    holds = not lapsed(said["binds"], bound)
    if said["stage"] == "request":
        return ("request",) if holds else ()
    # The agent has answered already, so the request is past asking about.
    return ("request", "result") if holds else ("request",)


def reviews_of(entries: Sequence[Entry]) -> list[DecisionBody]:
    """The decisions, as an envelope names them."""
    return [entry.body for entry in DECISION.among(entries) if entry.body]
