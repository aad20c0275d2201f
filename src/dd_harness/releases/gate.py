"""What a release is measured on, and whether that lets it go live. The deployment sets both."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches

from pydantic import ValidationError

from dd_harness.base.config import explain
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.ledger.manifests import Manifest
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Reader
from dd_harness.ledger.view import tenant_of
from dd_harness.releases.cases import Dataset, load_dataset
from dd_harness.releases.differences import action_classes
from dd_harness.releases.feedback import SCENARIO, verified_cases, why_left_out
from dd_harness.releases.history import Trial
from dd_harness.releases.report import NOTHING_MEASURED, CaseResult, Report
from dd_harness.releases.safeguards import NEEDS_APPROVAL
from dd_harness.settings import Settings


async def required(
    store: Reader, settings: Settings, manifest: Manifest
) -> tuple[Dataset, list[str]]:
    """The deployment's cases with the verified corrections, and why any of those is left out."""
    if settings.release_dataset is None:
        detail = "the deployment names no cases for releases; set release_dataset"
        raise Refused("release-not-ready", detail)
    try:
        dataset = await asyncio.to_thread(load_dataset, settings.release_dataset)
    except HarnessError as error:  # the cause may quote a case of a blind dataset
        where = str(error).partition(": ")[0]
        detail = f"the release_dataset has a mistake at {where}; `dd-harness eval run` names it"
        raise Refused("release-not-ready", detail) from None
    if any(case.scenario == SCENARIO for case in dataset.cases):
        detail = f"the scenario {SCENARIO!r} is kept for feedback; rename it in release_dataset"
        raise Refused("release-not-ready", detail)
    tenant = tenant_of(store.keys, Principal("", "", tenant=settings.release_tenant))
    profile, learnt, left_out = Profile.model_validate(manifest.profile), [], []
    async for case in verified_cases(store, tenant):
        record = await Record.load(store, str(case.run))
        if record and (why := why_left_out(record, case.expect, profile)):
            left_out.append(f"the verified correction {case.id} is left out: {why}")
        else:
            learnt.append(case)
    try:
        whole = Dataset.model_validate(dataset.document | {"cases": (*dataset.cases, *learnt)})
    except ValidationError as error:
        cause = explain(error.errors()[0])[1]
        raise Refused("release-not-ready", f"with the verified corrections, {cause}") from None
    # A correction reports a fault in what is in force. Only making one fail again stops a release.
    rates = whole.min_pass_rates | ({SCENARIO: 0.0} if learnt else {})
    return whole.model_copy(update={"min_pass_rates": rates}), left_out


def excused(cases: Iterable[CaseResult], dataset: Dataset) -> Counter[str]:
    """By scenario, the cases that went unmeasured only since a call of theirs now needs approval.

    If they counted as missing, no release could follow the one that asked for that approval. A case
    that passes today is not among them, since the release itself brings in that call.
    """
    expecting = {case.id for case in dataset.cases if not case.expect.is_empty}
    return Counter(
        case.scenario
        for case in cases
        if case.id in expecting
        and case.scenario != SCENARIO
        and case.candidate.verdict == "NOT_MEASURED"
        and not (case.baseline and case.baseline.verdict == "PASSED")
        and (admission := case.candidate.admission)
        and (admission.unperformed or "").endswith(NEEDS_APPROVAL)
    )


def counted(report: Report, excused: Counter[str]) -> dict[str, int]:
    """The cases that count towards each scenario's minimum."""
    return {name: count + excused[name] for name, count in report.measured.items()}


def reasons(report: Report, excused: Counter[str], minimum: int) -> list[str]:
    """Why an evaluation does not let its release go live."""
    found = [one for one in report.reasons if not (excused and one.endswith(NOTHING_MEASURED))]
    found += too_few(counted(report, excused), minimum)
    if (row := report.scenarios.get(SCENARIO)) and row.regressions:
        found.append(f"{SCENARIO}: {row.regressions} that pass under what is in force now fail")
    return found


def mistyped(old: Profile, new: Profile, known: Collection[str]) -> Iterator[str]:
    """Approvals that are lost to the name of an action class which nothing else uses.

    `known` has the classes that the settings and the agents' cards name.
    """
    was, now = action_classes(old.agents), action_classes(new.agents)
    gated, gates = old.actions_requiring_approval, new.actions_requiring_approval
    known = {*known, *was.values(), *gated}
    idle = [action for action in gates if action not in {*known, *now.values()}]
    for name, action in now.items():
        if action in gates:
            continue
        needed = was.get(name) in gated
        if action not in known and (needed or get_close_matches(action.lower(), gates, 1, 0.8)):
            yield (
                f"{name} would need no approval, since its action class {action!r} is new; correct "
                "it, or list it in actions_requiring_approval until a later release"
            )
        elif needed and idle:
            yield (
                f"{name} would need no approval, and {idle[0]!r} in actions_requiring_approval is "
                "nobody's action class; correct or remove it"
            )


def undecided(report: Report, excused: Counter[str]) -> Iterator[str]:
    """The cases that ran, and count neither for the release nor against it."""
    for scenario, count in excused.items():
        yield f"{scenario}: {count} not measured, as what is in force needs approval for the call"
    if row := report.scenarios.get(SCENARIO):
        if still := row.candidate.failed - row.regressions:
            yield f"{SCENARIO}: {still} not mended, which what is in force does not pass either"
        if untried := row.candidate.not_measured:
            yield f"{SCENARIO}: {untried} not measured, as an evaluation may not make that call"


def too_few(measured: Mapping[str, int], minimum: int) -> Iterator[str]:
    """Names each scenario with too few measured cases. Verified corrections have no minimum."""
    for scenario, count in measured.items():
        if scenario != SCENARIO and count < minimum:
            yield f"the scenario {scenario!r} has {count} measured cases, and needs {minimum}"


def objections(trial: Trial | None, dataset: Dataset, minimum: int, publications: int) -> list[str]:
    """Why it cannot be published. Only its latest evaluation counts, while that is up to date."""
    if trial is None:
        return ["it has not been evaluated"]
    if trial.verdict is None or not trial.measured.passed:
        return [f"its latest evaluation did not pass ({'; '.join(trial.measured.reasons)})"]
    found = list(too_few(trial.verdict["measured"], minimum))
    if trial.terms["publications"] != publications:
        found.append("what is published has changed since its evaluation; evaluate it again")
    if trial.terms["dataset"] != dataset.digest:
        found.append("the required cases have changed since its evaluation; evaluate it again")
    return found
