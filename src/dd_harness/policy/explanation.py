"""Says how a profile would decide a call, rule by rule. It uses admission itself."""

from dd_harness.case import Case, Failure, Referral
from dd_harness.policy.admission import Admission, admit_request, admit_result, precheck
from dd_harness.policy.options import Stage
from dd_harness.policy.rules import facts_of
from dd_sdk.documents import Json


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
