"""The profile's ordered rules. The first that holds decides."""

from dataclasses import dataclass, field

from dd_harness.case import Case, Failure
from dd_harness.policy.expressions import Unevaluable, holds, variables
from dd_harness.policy.options import Rule, Stage
from dd_sdk.documents import Json


@dataclass
class Ruling:
    denial: Failure | None = None
    referral: Rule | None = None
    exceptions: list[str] = field(default_factory=list)
    """The ids of the exceptions that it rests on."""
    noted: list[Json] = field(default_factory=list)
    """The rule that decided, and those that were observed or excepted before it."""


def apply_rules(case: Case, stage: Stage, answer: Json | None = None) -> Ruling:
    """`answer` holds a result's `outcome`, `evidence` and, if it has one, `payload`."""
    ruling = Ruling()
    rules = (
        [] if case.is_guard else [r for r in case.profile.rules if r.covers(stage, case.agent_id)]
    )
    facts = facts_of(case) | (answer or {}) if rules else {}
    for rule in rules:
        note: Json = {"rule": rule.id, "stage": stage, "mode": rule.mode, "reason": rule.reason}
        try:
            if not holds(rule.when, facts):
                continue
        except Unevaluable as error:
            if "payload" not in facts and "payload" in variables(rule.when):
                continue  # an abstention releases no payload, so the rule has nothing to stop
            why = f"the rule {rule.id!r} could not be evaluated: {error}"
            ruling.noted.append({**note, "decision": "deny", "reason": why})
            if rule.mode == "observe":
                continue
            ruling.denial = Failure("policy-denied", why)
            break
        ruling.noted.append(note := {**note, "decision": rule.then})
        if rule.mode == "observe":
            continue
        if exception := case.standing.exceptions.get(rule.id):
            note["exception"] = exception
            ruling.exceptions.append(exception)
            continue
        if rule.then == "deny":
            detail = f"the rule {rule.id!r} denies it: {rule.reason}"
            ruling.denial = Failure("policy-denied", detail, instead=_way_forward(rule))
        ruling.referral = rule if rule.then == "refer" else None
        break
    return ruling


def facts_of(case: Case) -> Json:
    who = case.principal
    principal = {"id": who.id, "kind": who.kind, "assurance": who.assurance, "tenant": who.tenant}
    sets = {"roles": sorted(who.roles), "scopes": sorted(who.scopes)}
    return {
        "principal": {**principal, **sets, "app": who.via.id if who.via else ""},
        "agent": case.agent_id,
        "action_class": case.terms.action_class,
        "input": case.input,
        "parts": list(case.parts),
        "now": case.at,
    }


def _way_forward(rule: Rule) -> str | None:
    exception = f"ask a steward for an exception to {rule.id!r}" if rule.exceptions else None
    return rule.instead or exception
