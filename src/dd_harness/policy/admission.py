"""Steps 1 and 2: whether a call may go to its agent."""

from datetime import timedelta

from dd_harness.agents.cards import MESSAGE_SCHEMAS, Card
from dd_harness.case import Case, Failure, Referral


def admit(case: Case) -> Failure | None:
    """Step 1: apply the profile."""
    profile, name = case.profile, case.agent_id
    if name not in profile.agents and not case.is_guard:
        return Failure("agent-not-permitted", f"{profile.ref} does not list the agent {name!r}")
    if case.turn > profile.max_turns:
        limit = f"{profile.ref} allows {profile.max_turns} turns in one task"
        return Failure("policy-denied", f"{limit}; begin a new task")
    if cause := _bad_lineage(case):
        return Failure("policy-denied", cause)
    if isinstance(case.card, Failure):
        return case.card
    spec, permitted = case.card.spec, case.terms.action_class
    if spec and spec.action_class != permitted:
        declared = f"{name!r} declares the action class {spec.action_class!r}"
        return Failure("action-class-mismatch", f"{declared}; {profile.ref} permits {permitted!r}")
    return None


def check_input(case: Case) -> Failure | None:
    """Step 2: the input is of a class that the agent accepts, and fits that class's schema."""
    spec = case.card.spec if isinstance(case.card, Card) else None
    accepts = spec.accepts if spec else MESSAGE_SCHEMAS
    schema = accepts.of(case.input)
    if schema is None:
        wanted = f"{case.agent_id!r} accepts {accepts.names}"
        found = repr(case.input.get("schema_class"))[:80]
        return Failure("input-not-accepted", f"the input's schema_class is {found}; {wanted}")
    if faults := schema.faults(case.input):
        listed = "; ".join(f"{fault.pointer('/input')}: {fault.message}" for fault in faults)
        return Failure("input-not-accepted", listed)
    return None


def refer(case: Case) -> Referral | Failure | None:
    """The end of step 1. It follows step 2, so that no steward is asked about malformed input."""
    action = case.terms.action_class
    if action not in case.profile.actions_requiring_approval:
        return None
    if case.lineage:
        return Failure("policy-denied", f"{action!r} needs approval, so it cannot be delegated")
    expires = case.at + timedelta(seconds=case.profile.review_expires_s)
    return Referral(f"The action class {action!r} needs a steward's approval.", expires)


def _bad_lineage(case: Case) -> str | None:
    profile, name = case.profile, case.agent_id
    if not case.lineage or case.is_guard:
        return None
    if name in case.lineage:
        return f"delegating to {name!r} would be a cycle"
    if len(case.lineage) > profile.max_delegation_depth:
        return f"{profile.ref} limits delegation to a depth of {profile.max_delegation_depth}"
    parent = profile.agents.get(case.lineage[-1])
    if parent is None or (parent.delegates is not None and name not in parent.delegates):
        return f"{profile.ref} does not let {case.lineage[-1]!r} delegate to {name!r}"
    return None
