"""A workflow waits for stewards, and goes on after a restart or a crash."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest
from support.accounts import MIT, SOURCES, citing
from support.parts import make_conductor
from support.workflows import STEWARD, broken, ended, flow, job, replays, statuses, until, worker

from dd_harness.audit.replay import Replayer
from dd_harness.base.errors import Refused
from dd_harness.conductor.reviews import ReviewSearch
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query
from dd_harness.ledger.view import owner_of
from dd_harness.testing import PERMISSIVE, TEST_PRINCIPAL, ScriptedAgent

APPROVING = {**PERMISSIVE, "actions_requiring_approval": ["deposit"]}


class Depositing:
    def __init__(self, folder, **more):
        self.first = ScriptedAgent("first", citing(MIT, n=1), grounding_mode="retrieval")
        self.act, self.last = worker("act", {"n": 2}, action_class="deposit"), worker("last")
        self.flow = flow(
            {"id": "first", "agent": "first"},
            {"id": "act", "agent": "act", "needs": "first", "side_effect": True},
            {"id": "last", "agent": "last", "needs": "act"},
            output={"n": "steps.first.payload.n + steps.act.payload.n"},
            **more,
        )
        self.folder = folder

    def conductor(self, *more, **profile):
        agents = self.flow, self.first, self.act, self.last, *more
        return make_conductor(self.folder, *agents, profile=APPROVING | profile, sources=SOURCES)

    @property
    def calls(self):
        return [len(agent.calls) for agent in (self.first, self.act, self.last)]


async def queue(conductor):
    page = await conductor.parts.reviews.page(STEWARD, ReviewSearch())
    return [item["invocation_id"] for item in page["items"]]


async def test_a_step_waits_as_an_ordinary_review_and_the_workflow_goes_on_by_itself(tmp_path):
    w = Depositing(tmp_path)
    budgets = [{"per": "principal", "window": "month", "agents": ["flow"], "calls": 4}]
    async with w.conductor(budgets=budgets) as conductor:
        paused = await conductor.invoke(job())
        assert (paused.state, paused.envelope.outcome.final, w.calls) == (
            "waiting",
            False,
            [1, 0, 0],
        )
        assert statuses(paused) == {"first": "succeeded", "act": "waiting", "last": "pending"}
        (review,) = await queue(conductor)
        assert paused.envelope.awaits == [review]
        asker = replace(TEST_PRINCIPAL, roles=frozenset({"steward"}))
        for name, who, slug in ((review, asker, "own-work"), (paused.id, STEWARD, "not-found")):
            with pytest.raises(Refused) as refused:
                await conductor.parts.reviews.decide(name, who, "approve", "Fine")
            assert refused.value.slug == slug
        await conductor.parts.reviews.decide(review, STEWARD, "approve", "Fine")
        run = await ended(conductor, paused.id)
        assert (run.envelope.payload["n"], w.calls) == (3, [1, 1, 1])
        assert [check.status for check in run.envelope.checks.sources] == ["verified"]
        assert len(run.envelope.children) == 3
        assert (await conductor.read(review)).envelope.parent_invocation_id == run.id
        assert await replays(conductor, run)
        replayer = Replayer(conductor.parts.store, [], tmp_path)
        for name in (run.id, review):
            assert (
                await replayer.replay(await Record.load(conductor.parts.store, name))
            ).result == "same"


async def test_a_pause_outlasts_a_restart_and_a_change_of_the_file(tmp_path):
    w = Depositing(tmp_path)
    async with w.conductor() as conductor:
        paused = await conductor.invoke(job())
    w.flow = flow({"id": "other", "agent": "last"})
    async with w.conductor() as conductor:
        await conductor.parts.reviews.decide(paused.envelope.awaits[0], STEWARD, "approve", "Fine")
        run = await ended(conductor, paused.id)
    assert (run.envelope.payload["n"], w.calls) == (3, [1, 1, 1])


@pytest.mark.parametrize("ending", ["review-rejected", "review-expired"])
async def test_a_step_that_is_not_approved_fails_the_workflow(tmp_path, ending):
    w = Depositing(tmp_path)
    async with w.conductor(review_expires_s=0.1 if "expired" in ending else 600) as conductor:
        paused = await conductor.invoke(job())
        if "rejected" in ending:
            await conductor.parts.reviews.decide(paused.envelope.awaits[0], STEWARD, "reject", "No")
        run = await ended(conductor, paused.id)
    assert (run.envelope.problem.slug, w.calls) == (ending, [1, 0, 0])


async def test_cancelling_a_paused_workflow_withdraws_its_review(tmp_path):
    w = Depositing(tmp_path)
    async with w.conductor() as conductor:
        paused = await conductor.invoke(job())
        await conductor.parts.recovery.cancel(
            owner_of(conductor.parts.store.keys, TEST_PRINCIPAL), paused.id, None
        )
        assert (await ended(conductor, paused.envelope.awaits[0])).state == "canceled"
        assert await queue(conductor) == []


async def test_a_failure_beside_a_waiting_step_withdraws_its_review(tmp_path):
    async def later(_):
        await until(lambda: queue(conductor))
        broken(_)

    workflow = flow({"id": "a", "agent": "act"}, {"id": "b", "agent": "bad"})
    agents = workflow, worker("act", action_class="deposit"), worker("bad", later)
    async with make_conductor(tmp_path, *agents, profile=APPROVING) as conductor:
        run = await conductor.invoke(job())
        (step,) = await conductor.parts.store.runs(Query(agent="act"))
        assert (run.state, (await ended(conductor, step.id)).state) == ("failed", "canceled")
        assert await replays(conductor, run)


async def test_a_workflow_s_own_approval_lasts_through_its_pauses(tmp_path):
    w = Depositing(tmp_path, action_class="deposit")
    async with w.conductor() as conductor:
        referred = await conductor.invoke(job())
        await conductor.parts.reviews.decide(referred.id, STEWARD, "approve", "Fine")

        async def paused():
            return ((await conductor.read(referred.id)).document or {}).get("awaits")

        assert await until(paused) == await queue(conductor)
        with pytest.raises(Refused, match="has been decided"):
            await conductor.parts.reviews.decide(referred.id, STEWARD, "approve", "Again")
        await conductor.parts.reviews.decide((await paused())[0], STEWARD, "approve", "Fine")
        assert (await ended(conductor, referred.id)).state == "completed"


async def test_a_pause_passes_up_through_a_workflow_that_is_a_step(tmp_path):
    w = Depositing(tmp_path)
    outer = flow({"id": "in", "agent": "flow"}, name="outer", output={"n": "steps['in'].payload.n"})
    async with w.conductor(outer, max_delegation_depth=2) as conductor:
        paused = await conductor.invoke(job("outer"))
        assert paused.envelope.awaits == await queue(conductor)
        await conductor.parts.reviews.decide(paused.envelope.awaits[0], STEWARD, "approve", "Fine")
        run = await ended(conductor, paused.id)
    assert (run.envelope.payload["n"], w.calls) == (3, [1, 1, 1])
    assert [item.source_id for item in run.envelope.evidence] == ["MIT"]


@pytest.mark.parametrize("idempotent", [True, False])
async def test_a_shutdown_leaves_a_workflow_to_go_on_and_repeats_no_effect(tmp_path, idempotent):
    async def slow_at_first(_):
        await asyncio.sleep(600 * (len(slow.calls) == 1))

    first, slow = worker("first"), worker("slow", slow_at_first, idempotent=idempotent)
    steps = {"id": "a", "agent": "first"}, {"id": "b", "agent": "slow", "needs": "a", "tries": 2}
    conductor = await make_conductor(tmp_path, flow(*steps), first, slow).__aenter__()
    running = asyncio.create_task(conductor.invoke(job(key="k")))
    await until(lambda: slow.calls)
    await conductor.close(grace_s=0)
    with pytest.raises(Refused, match="goes on afterwards"):
        await running
    async with make_conductor(tmp_path, flow(*steps), first, slow) as conductor:
        run = await conductor.invoke(job(key="k"))
    assert (len(first.calls), len(slow.calls)) == (1, 1 + idempotent)
    assert run.state == "completed" if idempotent else run.envelope.problem.effect == "unknown"


async def test_a_crash_after_any_entry_goes_on_and_calls_no_agent_twice(tmp_path):
    w = Depositing(tmp_path / "whole")
    async with w.conductor() as conductor:
        paused = await conductor.invoke(job())
        await conductor.parts.reviews.decide(paused.envelope.awaits[0], STEWARD, "approve", "Fine")
        await ended(conductor, paused.id)
    (segment,) = (tmp_path / "whole" / "ledger").rglob("*.jsonl")
    lines = segment.read_bytes().splitlines(keepends=True)
    headers = [json.loads(line)["header"] for line in lines]
    agents = {h["run"]: h["facts"]["agent"] for h in headers if "agent" in h["facts"]}
    begin = next(n for n, h in enumerate(headers) if h["run"] == paused.id)
    for cut in range(begin + 1, len(lines)):
        w = Depositing(tmp_path / str(cut))
        shutil.copytree(tmp_path / "whole" / "keys", w.folder / "keys")
        (copy := w.folder / segment.relative_to(tmp_path / "whole")).parent.mkdir(parents=True)
        copy.write_bytes(b"".join(lines[:cut]))
        begun, done = (
            {agents[h["run"]] for h in headers[:cut] if h["kind"] == kind} - {"flow"}
            for kind in ("intent", "result")
        )
        async with w.conductor() as conductor:

            async def approved_to_its_end(conductor=conductor):
                for review in await queue(conductor):
                    await conductor.parts.reviews.decide(review, STEWARD, "approve", "Fine")
                run = await conductor.read(paused.id)
                return run.state not in ("working", "waiting") and run

            run = await until(approved_to_its_end)
            assert await replays(conductor, run)
        if begun == done:
            assert w.calls == [name not in done for name in ("first", "act", "last")], cut
            assert (run.envelope.payload["n"], len(run.envelope.children)) == (3, 3)
        else:
            assert (run.envelope.problem.slug, w.calls) == ("run-interrupted", [0, 0, 0]), cut
