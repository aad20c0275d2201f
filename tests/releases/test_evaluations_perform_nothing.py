"""An evaluation makes no call that acts, by any road, and its reports say where it stopped."""

from dataclasses import replace

import pytest
from support.accounts import account, ask, say, the_input
from support.parts import make_conductor
from support.workflows import STEWARD, flow, job

from dd_harness.cli.evaluate import print_report
from dd_harness.domain.profile import Profile
from dd_harness.releases.cases import Dataset
from dd_harness.releases.report_formats import junit, page
from dd_harness.releases.runner import Subject, evaluate
from dd_harness.testing import PERMISSIVE, ScriptedAgent

SUCCEEDS = {"outcome": "succeeded"}
DENY = {"id": "r", "agents": ["actor"], "when": "true", "then": "deny", "reason": "Never."}


def changed(snapshot, **changes):
    return replace(snapshot, profile=Profile.model_validate(snapshot.profile.document | changes))


async def measure(conductor, request, *expected, concurrency=8, **changes):
    cases = [{"id": f"c{n}", "input": request.input, "expect": e} for n, e in enumerate(expected)]
    dataset = Dataset(name="set", agent=request.agent_id, cases=cases)
    candidate = Subject(changed(conductor.parts.snapshot, **changes), "new", "the draft")
    baseline = Subject(conductor.parts.snapshot, "old", "what is in force")
    return await evaluate(
        conductor.parts, dataset, STEWARD, candidate, baseline, concurrency=concurrency
    )


async def delegate(call):
    await call.grant.delegate("actor", say("Do it.").input)
    return account([the_input(call)])


@pytest.mark.parametrize("road", ["case", "child", "step", "guard"])
@pytest.mark.parametrize(("now", "calls"), [("deposit", 0), ("read", 2)])
async def test_the_class_in_force_decides_on_every_road(tmp_path, road, now, calls):
    actor = ScriptedAgent("actor", "pass")
    step = {"id": "act", "agent": "actor", "input": {"message_text": "'Do it.'"}}
    others = flow(step), ScriptedAgent("agent", delegate, grounding_mode="delegation")
    guarded = {"action_class": "advise", "guards": [{"agent": "actor", "on": "output"}]}
    agents = {"actor": now, "agent": "advise", "flow": "advise", "guarded": guarded}
    request = {"case": say("x", "actor"), "child": ask(), "step": job()}.get(road)
    async with make_conductor(
        tmp_path,
        actor,
        *others,
        ScriptedAgent("guarded", "Fine."),
        profile=PERMISSIVE | {"agents": agents},
    ) as conductor:
        renamed = agents | {"actor": "advise"}
        report = await measure(conductor, request or say("x", "guarded"), SUCCEEDS, agents=renamed)
    assert len(actor.calls) == calls
    for result in (report.cases[0].candidate, report.cases[0].baseline):
        assert ("'deposit', is not in evaluable_actions" in str(result.admission)) == (not calls)


@pytest.mark.parametrize("road", ["case", "step"])
@pytest.mark.parametrize("now", ["deny", "refer", "approve"])
async def test_scoring_a_draft_as_if_approved_lifts_nothing_in_force(tmp_path, road, now):
    actor = ScriptedAgent("actor", "Done.")
    step = {"id": "act", "agent": "actor", "input": {"message_text": "'Do it.'"}}
    gated, agents = {"actions_requiring_approval": ["read"]}, {"actor": "read", "flow": "advise"}
    stop = {"id": "r", "when": "true", "then": now, "reason": "No.", "agents": ["actor"]}
    live = PERMISSIVE | {"agents": agents} | (gated if now == "approve" else {"rules": [stop]})
    request = job() if road == "step" else say("x", "actor")
    async with make_conductor(tmp_path, actor, flow(step), profile=live) as conductor:
        report = await measure(conductor, request, SUCCEEDS, rules=[], **gated)
    assert not actor.calls
    assert "the profile in force" in report.cases[0].candidate.admission.unperformed


async def test_the_decision_is_scored_and_every_report_shows_it(tmp_path, capsys):
    actor = ScriptedAgent("actor", "Withdrawn.")
    expected = SUCCEEDS, {"problem": "policy-denied"}, {"payload": {"message_text": "Withdrawn."}}
    async with make_conductor(tmp_path, actor, profile=PERMISSIVE | {"rules": [DENY]}) as conductor:
        report = await measure(conductor, say("x", "actor"), *expected, rules=[])
    assert actor.calls == []
    assert [(c.candidate.verdict, c.baseline.verdict) for c in report.cases] == [
        ("PASSED", "FAILED"),
        ("FAILED", "PASSED"),
        ("NOT_MEASURED", "FAILED"),
    ]
    assert {c.baseline.admission.decision for c in report.cases} == {"denied"}
    assert (report.total.candidate.admission_only, report.total.regressions) == (3, 1)
    print_report(report)
    for shown in (capsys.readouterr().out, junit(report).decode(), page(report).decode()):
        assert shown.count("ended at admission: allowed, and not performed") == 3


async def test_a_denial_that_comes_into_force_meanwhile_holds(tmp_path):
    def reply(_):
        conductor.parts.snapshots.current = changed(conductor.parts.snapshot, rules=[DENY])
        return "Done."

    actor = ScriptedAgent("actor", reply)
    async with make_conductor(tmp_path, actor) as conductor:
        await measure(conductor, say("x", "actor"), SUCCEEDS, SUCCEEDS, concurrency=1)
    assert len(actor.calls) == 1


@pytest.mark.parametrize("stop", ["guard", "privacy"])
async def test_a_guard_or_privacy_rule_in_force_is_not_lifted_early(tmp_path, stop):
    actor = ScriptedAgent("actor", "Done.", boundary="external")
    terms = {"action_class": "advise", "guards": [{"agent": "guard", "on": "input"}]}
    live = {"agents": {"actor": terms}} if stop == "guard" else {"privacy": {"external": "refuse"}}
    guard = ScriptedAgent("guard", "object")
    async with make_conductor(tmp_path, actor, guard, profile=PERMISSIVE | live) as conductor:
        lifted = {"agents": {"actor": "advise"}, "privacy": {}}
        report = await measure(conductor, say("ada@example.org", "actor"), SUCCEEDS, **lifted)
    assert (actor.calls, report.passed) == ([], False)
