"""Applies the profile: whether a call may go to its agent and its result be released, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta

from dd_harness.checks.case import Case
from dd_harness.domain.card import MESSAGE_SCHEMAS, Card, Schema
from dd_harness.domain.expressions import Facts, Unevaluable, variables
from dd_harness.domain.failure import Failure, Referral
from dd_harness.domain.profile import Rule, Stage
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
    rules = () if case.kind == "guard" else case.profile.rules_for(stage, case.agent_id)
    if not rules:
        return ruling
    facts = facts_of(case) | (answer or {})
    holds = Facts(facts).holds
    for rule in rules:
        note: Json = {"rule": rule.id, "stage": stage, "mode": rule.mode, "reason": rule.reason}
        try:
            if not holds(rule.when):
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
        "parent": case.lineage[-1] if case.lineage else "",
        "tool_calls": tool_calls_of(case.standing.tool_calls),
    }


def tool_calls_of(called: Mapping[str, str]) -> list[Json]:
    """As a rule reads them."""
    return [{"tool": name, "action_class": action} for name, action in called.items()]


def _way_forward(rule: Rule) -> str | None:
    exception = f"ask a steward for an exception to {rule.id!r}" if rule.exceptions else None
    return rule.instead or exception


@dataclass
class Admission:
    stop: Failure | Referral | None
    ruling: Ruling = field(default_factory=Ruling)


def precheck(case: Case) -> Failure | None:
    """What comes before the rules, so that no rule or steward meets a malformed input."""
    return _permitted(case) or case.standing.refusal or _check_input(case)


def admit_request(case: Case) -> Admission:
    if failure := precheck(case):
        return Admission(failure)
    ruling, action = apply_rules(case, "request"), case.terms.action_class
    grounds = {}
    if action in case.profile.actions_requiring_approval:
        grounds[f"action:{action}"] = f"The action class {action!r} needs a steward's approval."
    if case.standing.unapproved and not (grounds or ruling.referral):
        grounds["in-force"] = case.standing.unapproved
    stop = ruling.denial or _refer(case, "request", ruling, grounds)
    if not stop and (why := case.standing.unperformed):
        stop = Failure("not-performed", why)
    return Admission(stop, ruling)


def admit_result(case: Case, answer: Json, doubt: str | None = None) -> Admission:
    """`doubt` is why the claim checks refer the answer, if they do."""
    unchecked = {"claims": [], "claims_check": {"mode": case.terms.claims, "status": "not-run"}}
    ruling = apply_rules(case, "result", unchecked | answer)
    grounds = {"claims": f"The answer needs a steward: {doubt}."} if doubt else {}
    if ruling.denial:
        return Admission(replace(ruling.denial, acted=True), ruling)
    if case.terms.review_results:
        grounds["results"] = "A steward reviews this agent's results."
    elif case.terms.review_referrals and answer["outcome"]["status"] == "referred":
        grounds["referrals"] = "The agent referred the matter to a steward."
    return Admission(_refer(case, "result", ruling, grounds), ruling)


def _permitted(case: Case) -> Failure | None:
    profile, name = case.profile, case.agent_id
    if until := case.standing.circuit_open_until:
        detail = f"calls to {name!r} were denied too often, and are stopped until {until}"
        detail += " or until a steward resets the circuit (denial_circuit)"
        return Failure("circuit-open", detail)
    if not profile.effective.holds(case.at):
        return Failure("policy-denied", f"{profile.ref} is not in effect at this time")
    if (app := case.principal.via) and app.id not in profile.apps:  # it was listed when it asked
        return Failure("policy-denied", f"{profile.ref} does not let the app act for others")
    if case.tool_of and not profile.terms_of(name, case.tool_of):
        detail = f"{profile.ref} does not give {case.tool_of!r} the tool {name!r}"
        return Failure("agent-not-permitted", detail)
    if name not in profile.agents and case.kind not in ("guard", "tool"):
        return Failure("agent-not-permitted", f"{profile.ref} does not list the agent {name!r}")
    if case.turn > profile.max_turns:
        limit = f"{profile.ref} allows {profile.max_turns} turns in one task (max_turns)"
        return Failure("policy-denied", limit, instead="begin a new task")
    if cause := _bad_lineage(case):
        return Failure("policy-denied", cause)
    if isinstance(case.card, Failure):
        return case.card
    spec, permitted = case.card.spec, case.terms.action_class
    if spec and spec.action_class != permitted:
        declared = f"{name!r} declares the action class {spec.action_class!r}"
        return Failure("action-class-mismatch", f"{declared}; {profile.ref} permits {permitted!r}")
    return None


def _check_input(case: Case) -> Failure | None:
    """The input is of a class that the agent accepts, and fits that class's schema."""
    if case.kind == "tool" and isinstance(case.card, Card):
        return _check_arguments(case, case.card)
    spec = case.spec
    accepts = spec.accepts if spec else MESSAGE_SCHEMAS
    schema = accepts.of(case.input)
    if schema is None:
        wanted = f"{case.agent_id!r} accepts {accepts.names}"
        named = case.input.get("schema_class")
        found = "missing" if named is None else repr(named)[:80]
        return Failure("input-not-accepted", f"the input's schema_class is {found}; {wanted}")
    return _misfit(schema, case.input)


def _check_arguments(case: Case, tool: Card) -> Failure | None:
    try:
        return _misfit(tool.arguments, case.input)
    except (ValueError, RuntimeError):
        return Failure("agent-error", "the tool's schema does not compile, so nothing can be sent")


def _misfit(schema: Schema, document: Json) -> Failure | None:
    if faults := schema.faults(document):
        listed = "; ".join(f"{fault.pointer('/input')}: {fault.message}" for fault in faults)
        return Failure("input-not-accepted", listed)
    return None


def _refer(
    case: Case, stage: Stage, ruling: Ruling, grounds: dict[str, str]
) -> Referral | Failure | None:
    if ruling.referral:
        grounds = {f"rule:{ruling.referral.id}": ruling.referral.reason, **grounds}
    if not grounds or stage in case.standing.approved or (case.follows and stage == "request"):
        return None
    reason, acted = " ".join(grounds.values()), stage == "result"
    if case.kind == "tool" and acted:  # the agent cannot wait for it
        return Failure("policy-denied", f"{reason} So the tool's result is withheld.", acted)
    if (case.lineage and not case.standing.may_wait) or case.kind == "guard":
        return Failure("policy-denied", f"{reason} So it cannot be delegated.", acted)
    expires = case.at + timedelta(seconds=case.profile.review_expires_s)
    return Referral(reason, expires, stage, tuple(grounds))


def _bad_lineage(case: Case) -> str | None:
    profile, name = case.profile, case.agent_id
    if not case.lineage or case.kind in ("guard", "tool"):
        return None
    if name in case.lineage:
        return f"delegating to {name!r} would be a cycle"
    if len(case.lineage) > profile.max_delegation_depth:
        depth = profile.max_delegation_depth
        return f"{profile.ref} limits delegation to a depth of {depth} (max_delegation_depth)"
    parent = profile.agents.get(case.lineage[-1])
    if parent is None or (parent.delegates is not None and name not in parent.delegates):
        return f"{profile.ref} does not let {case.lineage[-1]!r} delegate to {name!r}"
    return None


def explain(case: Case, answer: Json | None = None) -> Json:
    """The request's stage and, unless that denies, the stage of a supposed `answer`."""
    stages = [_stage(case, "request", admit_request(case), reached=precheck(case) is None)]
    if answer is not None and stages[0]["decision"] != "deny":
        stages.append(_stage(case, "result", admit_result(case, answer), reached=True))
    decisions = {stage["decision"] for stage in stages}
    return {
        "decision": next(word for word in ("deny", "refer", "allow") if word in decisions),
        "policy_bundle_ref": case.profile.ref,
        "principal": facts_of(case)["principal"] if case.agent_id in case.profile.agents else None,
        "stages": stages,
    }


def _stage(case: Case, stage: Stage, admission: Admission, *, reached: bool) -> Json:
    noted = {note["rule"]: note for note in admission.ruling.noted}
    trail, decider = [], None
    for rule in (rule for rule in case.profile.rules if rule.on == stage):
        note = noted.get(rule.id)
        if not rule.covers(stage, case.agent_id):
            found = "is for other agents"
        elif decider or not reached:
            found = "is not reached"
        elif note is None:
            found = "does not hold"
        elif rule.mode == "observe":
            found = f"is only observed, and would {note['decision']}: {note['reason']}"
        else:
            found, decider = f"decides: {note['decision']}", note
        trail.append({"rule": rule.id, "when": rule.when, "found": found})
    told: Json = {"stage": stage, "rule": decider["rule"] if decider else None, "rules": trail}
    match admission.stop:
        case Failure(slug, detail, instead=instead):
            return told | {"decision": "deny", "why": detail, "problem": slug, "instead": instead}
        case Referral(reason, grounds=grounds):
            return told | {"decision": "refer", "why": reason, "grounds": list(grounds)}
    why = decider["reason"] if decider else "no rule stops it, and the profile lists the agent"
    return told | {"decision": "allow", "why": why}
