"""Workflows where a call is refused, a judge is missing, or effects lie deeper."""

import asyncio

import pytest
from support.parts import make_conductor
from support.workflows import STEWARD, broken, ended, flow, job, replays, steps_of, until, worker

from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query
from dd_harness.testing import PERMISSIVE, ScriptedAgent

NEVER = [{"holds": "false"}]


def profile(names, **terms):
    agents = {name: {"action_class": "advise", **terms.get(name, {})} for name in names.split()}
    return {**PERMISSIVE, "agents": agents, "max_delegation_depth": 3}


async def run_once(tmp_path, *agents, request=None, **settings):
    async with make_conductor(tmp_path, *agents, **settings) as conductor:
        run = await conductor.invoke(request or job())
        assert await replays(conductor, run)
        return run


async def test_a_side_effect_two_workflows_down_is_not_repeated(tmp_path):
    act = worker("act")
    inner = flow({"id": "a", "agent": "act", "side_effect": True}, name="inner")
    middle = flow({"id": "a", "agent": "inner"}, name="middle")
    outer = flow({"id": "a", "agent": "middle", "tries": 3, "verify": NEVER})
    await run_once(tmp_path, act, inner, middle, outer, profile=profile("act inner middle flow"))
    assert len(act.calls) == 1


async def test_no_item_begins_once_one_of_a_required_step_has_failed(tmp_path):
    act = worker("act", lambda asked: {"ok": asked["n"] != 0})
    step = {"id": "a", "agent": "act", "each": "input.all", "input": {"n": "item"}}
    workflow = flow(
        step | {"side_effect": True, "verify": [{"holds": "payload.ok"}]}, max_parallel=1
    )
    run = await run_once(tmp_path, act, workflow, request=job(all=list(range(20))))
    assert run.document["problem"]["type"] == "/problems/gate-closed"
    assert len(act.calls) < 10


async def test_a_member_that_is_always_refused_does_not_stay_first(tmp_path):
    workflow = flow({"id": "a", "pool": {"members": ["barred", "good"]}})
    terms = profile("flow barred good", flow={"delegates": ["good"]})
    agents = worker("barred"), worker("good"), workflow
    async with make_conductor(tmp_path, *agents, profile=terms) as conductor:
        runs = [await conductor.invoke(job()) for _ in range(4)]
        assert [run.document.get("problem", {}).get("type") for run in runs[1:]] == [None] * 3
        assert all([await replays(conductor, run) for run in runs])


@pytest.mark.parametrize("why", ["breaker", "risk"])
async def test_a_further_try_passes_over_a_member_that_cannot_be_asked(tmp_path, why):
    answers = iter([False, True])
    first, other = worker("first", lambda _: {"ok": next(answers)}), worker("other", broken)
    other.health = "open" if why == "breaker" else "up"
    step = {"id": "a", "pool": {"members": ["first", "other"]}, "tries": 2, "gates": {"risk": 0.5}}
    workflow = flow(step | {"verify": [{"holds": "payload.ok"}]})
    terms = profile("flow first other", other={"risk": 0.9 if why == "risk" else 0})
    run = await run_once(tmp_path, first, other, workflow, profile=terms)
    assert (run.document["outcome"]["status"], len(other.calls)) == ("succeeded", 0)


async def test_a_judge_that_cannot_be_paid_costs_the_agent_no_tries_or_standing(tmp_path):
    writer, judge = worker("writer"), worker("judge", {"verdict": "pass"})
    step = {"id": "a", "pool": {"members": ["writer"]}, "tries": 3, "verify": [{"judge": "judge"}]}
    workflow = flow(step, gates={"cost": 1}, prices={"writer": "0.1", "judge": 5})
    async with make_conductor(tmp_path, writer, judge, workflow) as conductor:
        run = await conductor.invoke(job())
        assert await replays(conductor, run)
        pulls = await conductor.parts.store.scan("pull", after=0)
    assert (len(writer.calls), len(pulls)) == (1, 0)
    assert "the cost gate closed" in run.document["problem"]["detail"]


async def test_the_default_input_keeps_its_class_for_an_agent_that_takes_several(tmp_path):
    classes = {"Job": {"type": "object"}, "Other": {"type": "object"}}
    inner = flow({"id": "a", "agent": "echo"}, name="inner", accepts=classes)
    agents = worker("echo"), inner, flow({"id": "a", "agent": "inner"})
    run = await run_once(tmp_path, *agents, profile=profile("flow inner echo"))
    assert run.document["outcome"]["status"] == "succeeded"


async def test_an_agent_that_delegates_has_no_known_cost(tmp_path):
    boss = ScriptedAgent("boss", broken, grounding_mode="delegation")
    workflow = flow({"id": "a", "agent": "boss"}, gates={"cost": 0})
    run = await run_once(tmp_path, boss, workflow)
    assert (steps_of(run)["a"]["status"], boss.calls) == ("failed", [])


@pytest.mark.parametrize("said", ["Pass/fail: FAIL, it is invented", "Pass? No."])
async def test_a_judge_or_guard_that_only_begins_with_pass_has_not_passed(tmp_path, said):
    judge = ScriptedAgent("judge", said)
    workflow = flow({"id": "a", "agent": "writer", "verify": [{"judge": "judge"}]})
    terms = profile(
        "flow judge writer guarded", guarded={"guards": [{"agent": "judge", "on": "output"}]}
    )
    agents = judge, worker("writer"), worker("guarded", accepts={"Job": {}}), workflow
    async with make_conductor(tmp_path, *agents, profile=terms) as conductor:
        runs = [await conductor.invoke(job(name)) for name in ("flow", "guarded")]
    assert [run.document["outcome"]["status"] for run in runs] == ["failed", "failed"]
    assert len(judge.calls) == 2


async def test_a_restart_begins_no_approved_step_after_a_gate_has_ended_the_run(tmp_path):
    approved, restarted = asyncio.Event(), asyncio.Event()

    async def after(event):
        await event.wait()

    act = worker("act", action_class="deposit")
    agents = (
        act,
        worker("check", lambda _: after(approved)),
        worker("slow", lambda _: after(restarted), idempotent=True),
        flow(
            {"id": "act", "agent": "act"},
            {"id": "check", "agent": "check", "verify": NEVER},
            {"id": "slow", "agent": "slow"},
        ),
    )
    terms = {**PERMISSIVE, "actions_requiring_approval": ["deposit"]}
    first = await make_conductor(tmp_path, *agents, profile=terms).__aenter__()
    asking = asyncio.create_task(first.invoke(job()))

    async def halted():
        record = await Record.load(first.parts.store, invocation_id)
        return any(entry.body["key"] == "halt" for entry in record.of_kind("step"))

    (review,) = await until(lambda: first.parts.store.runs(Query(states=["waiting"]), limit=1))
    await first.parts.reviews.decide(review.id, STEWARD, "approve", "Fine")
    approved.set()
    invocation_id = (await first.read(review.id)).parent
    await until(halted)
    await first.close(grace_s=0)
    await asyncio.gather(asking, return_exceptions=True)
    restarted.set()
    async with make_conductor(tmp_path, *agents, profile=terms) as second:
        run = await ended(second, invocation_id)
        assert (run.document["problem"]["type"], act.calls) == ("/problems/gate-closed", [])
        assert await replays(second, run)
        assert (await ended(second, review.id)).state == "canceled"


@pytest.mark.parametrize("optional", [False, True])
async def test_a_step_that_is_refused_gives_the_caller_its_reason(tmp_path, optional):
    brief = worker("brief", accepts={"Job": {"properties": {"text": {"maxLength": 10}}}})
    steps = {"id": "a", "agent": "brief", "optional": optional}
    run = await run_once(tmp_path, brief, flow(steps), request=job(text="why " * 500))
    said = run.document["outcome"]["statement"] if optional else run.document["problem"]["detail"]
    assert "/input/text" in said and "is longer than 10 characters" in said
    assert "why why" not in str(run.document["workflow"])
