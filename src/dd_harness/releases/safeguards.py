"""Holds a configuration under evaluation to the limits of the one in force.

Without this, a proposal that nobody has approved could perform an action, send personal data out,
or read data that is closed to its author.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dd_harness.checks.case import Case
from dd_harness.checks.policy import admit_request
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.failure import Failure, Referral
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import ACTIONS, MAX_GUARDS, MAX_REGIONS, Policy, Profile
from dd_harness.sources.library import Sources
from dd_sdk.documents import Json

NEEDS_APPROVAL = "the profile in force needs a steward's approval for its action class"
"""Why a call is not performed, where nothing else is in its way."""


def safeguarded(
    subject: Snapshot, live: Callable[[], Snapshot], caller: Principal, evaluable: Sequence[str]
) -> Snapshot:
    """The subject as it is measured. `live` is asked at each call, since a reload may come."""

    def restraint(case: Case) -> Case:
        why = why_not_performed(case, live().profile, evaluable)
        return replace(case, standing=replace(case.standing, unperformed=why))

    now = live()
    opened = _open_to(caller, now.sources)
    closed = {source.pin.sha256 for source in now.sources} - opened
    opened_early = closed & _open_to(caller, subject.sources)
    return replace(
        subject,
        profile=_with_controls_of(subject.profile, now.profile),
        sources=Sources(s for s in subject.sources if s.pin.sha256 not in opened_early),
        restraint=restraint,
    )


def as_if_approved(case: Case) -> Case:
    """A case or a step that would wait only for its action class is admitted."""
    if case.kind != "tool" and _only_for_its_class(case, admit_request(case).stop):
        return replace(case, standing=replace(case.standing, approved=("request",)))
    return case


def _only_for_its_class(case: Case, stop: Failure | Referral | None) -> bool:
    return isinstance(stop, Referral) and stop.grounds == (f"action:{case.terms.action_class}",)


def why_not_performed(case: Case, live: Profile, evaluable: Sequence[str]) -> str | None:
    """Why an evaluation must not make this call, whatever its kind."""
    name = case.agent_id
    if not case.profile.terms_of(name, case.tool_of) and case.kind != "guard":
        return None  # its own profile denies it
    guards = {guard.agent for terms in live.agents.values() for guard in terms.guards}
    as_now = replace(
        case,
        profile=live,
        principal=live.with_roles(case.principal),
        kind="child" if case.kind == "guard" and name not in guards else case.kind,
    )
    stop = admit_request(as_now).stop
    if isinstance(stop, Failure):
        return f"the profile in force denies it: {stop.detail}"
    if stop and not _only_for_its_class(as_now, stop):
        return f"the profile in force refers it: {stop.reason}"
    for action in (as_now.terms.action_class, case.terms.action_class):
        if action not in evaluable and not (as_now.kind == "guard" and action == "guard"):
            return f"the action class of {name!r}, {action!r}, is not in evaluable_actions"
    return NEEDS_APPROVAL if stop else None


def _with_controls_of(new: Profile, now: Profile) -> Profile:
    """`new`, with the privacy gate and the enforced input guards of `now` as well."""
    whole = new.model_dump(mode="json")
    whole["privacy"] |= {
        "stored": _stricter(new.privacy.stored, now.privacy.stored),
        "external": _stricter(new.privacy.external, now.privacy.external),
    }
    for name in new.agents.keys() & now.agents.keys():
        own = new.agents[name].guards
        enforced = {(g.agent, g.on) for g in own if g.mode == "enforce"}
        dropped = [
            guard
            for guard in now.agents[name].guards
            if (guard.on, guard.mode) == ("input", "enforce")
            and (guard.agent, guard.on) not in enforced
        ]
        whole["agents"][name]["guards"] = [g.model_dump() for g in (*dropped, *own)][:MAX_GUARDS]
    return Profile.model_validate(whole)


def _stricter(new: Policy, now: Policy) -> Json:
    actions = {
        kind: max(action, new.actions.get(kind, "allow"), key=ACTIONS.index)
        for kind, action in now.actions.items()
        if action != new.actions.get(kind)
    }
    added = [region for region in new.phone_regions if region not in now.phone_regions]
    regions = [*now.phone_regions, *added][:MAX_REGIONS]
    return new.model_dump() | actions | {"phone_regions": regions}


def _open_to(caller: Principal, sources: Sources) -> set[str]:
    pins = (source.pin for source in sources.of_tenant(caller.tenant))
    return {pin.sha256 for pin in pins if pin.scope is None or pin.scope in caller.scopes}
