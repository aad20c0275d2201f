"""Steps 1 and 2: whether a call may go to its agent."""

from datetime import timedelta

from dd_harness.agents.cards import MESSAGE_SCHEMAS, Card
from dd_harness.case import Case, Failure, Referral


def admit(case: Case) -> Failure | None:
    """Step 1: apply the profile."""
    profile, name = case.profile, case.agent_id
    if name not in profile.agents:
        return Failure("agent-not-permitted", f"{profile.ref} does not list the agent {name!r}")
    if case.turn > profile.max_turns:
        limit = f"{profile.ref} allows {profile.max_turns} turns in one task"
        return Failure("policy-denied", f"{limit}; begin a new task")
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


def refer(case: Case) -> Referral | None:
    """The end of step 1. It follows step 2, so that no steward is asked about malformed input."""
    action = case.terms.action_class
    if action not in case.profile.actions_requiring_approval:
        return None
    expires = case.at + timedelta(seconds=case.profile.review_expires_s)
    return Referral(f"The action class {action!r} needs a steward's approval.", expires)
