"""Workflows as they run: the graph, gates, verifiers, pools, votes and routes."""

import asyncio
import json

import pytest
from support.accounts import MIT, SOURCES, account, citing, evidence, reference, the_input
from support.parts import make_conductor
from support.workflows import (
    STEWARD,
    broken,
    flow,
    job,
    replays,
    sent,
    statuses,
    steps_of,
    until,
    worker,
)

from dd_harness.conductor.run import Progress
from dd_harness.ledger.entries import Draft
from dd_harness.ledger.record import Record
from dd_harness.ledger.view import owner_of
from dd_harness.testing import PERMISSIVE, TEST_PRINCIPAL, ScriptedAgent
from dd_harness.workflows import critique
from dd_harness.workflows.replay import replay
from dd_sdk import content_hash

RIGHT = {"holds": "payload.n == 42", "finding": "n is not the answer"}


async def run_once(tmp_path, *agents, request=None, **settings):
    """Every run here must also replay, with no agent called."""
    async with make_conductor(tmp_path, *agents, **settings) as conductor:
        run = await conductor.invoke(request or job())
        calls = [len(agent.calls) for agent in agents if hasattr(agent, "calls")]
        assert await replays(conductor, run)
        assert calls == [len(agent.calls) for agent in agents if hasattr(agent, "calls")]
        return run


def permitting(**agents):
    terms = {name: {"action_class": "advise", **more} for name, more in agents.items()}
    return {**PERMISSIVE, "agents": terms}


async def test_independent_steps_run_at_once_and_later_ones_read_them(tmp_path):
    both = asyncio.Barrier(2)

    async def double(asked):
        await both.wait()
        return {"n": 2 * asked["n"]}

    workflow = flow(
        {"id": "a", "agent": "double", "input": {"n": "input.n"}},
        {"id": "b", "agent": "double", "input": {"n": "input.n + 1"}},
        {"id": "c", "agent": "echo", "needs": ["a", "b"]}
        | {"input": {"n": "steps.a.payload.n + steps['b'].payload.n"}},
        output={"n": "steps.c.payload.n"},
    )
    agents = worker("double", double), worker("echo", lambda asked: {"n": asked["n"]})
    run = await run_once(tmp_path, workflow, *agents, request=job(n=10))
    assert (run.envelope.payload["n"], len(run.envelope.children)) == (42, 3)
    assert run.envelope.workflow["result_hash"] == content_hash(run.envelope.payload)
    (receipt,) = steps_of(run)["c"]["receipts"]
    assert receipt["input_hash"] == content_hash(sent(agents[1].calls[0]))
    assert (receipt["agent"], receipt["verdict"], receipt["cost"]) == ("echo", "passed", None)
    assert (receipt["tokens"], receipt["charged"]) == (None, "0")


async def test_a_step_never_runs_after_a_failed_dependency(tmp_path):
    later = worker("later")
    workflow = flow({"id": "a", "agent": "bad"}, {"id": "b", "agent": "later", "after": "a"})
    run = await run_once(tmp_path, workflow, worker("bad", broken), later)
    assert (run.envelope.problem.slug, run.envelope.payload) == ("agent-error", None)
    assert "'a'" in run.envelope.problem.detail
    assert (statuses(run), later.calls) == ({"a": "failed", "b": "blocked"}, [])


async def test_a_failed_optional_step_degrades_the_result_and_keeps_the_rest(tmp_path):
    workflow = flow(
        {"id": "facts", "agent": "good"},
        {"id": "prose", "agent": "bad", "optional": True},
        output={"n": "steps.facts.payload.n", "prose": "steps.prose.status"},
    )
    run = await run_once(tmp_path, workflow, worker("good", {"n": 1}), worker("bad", broken))
    assert (run.envelope.outcome.status, run.envelope.outcome.degraded) == ("succeeded", True)
    assert (run.envelope.payload["n"], run.envelope.payload["prose"]) == (1, "failed")


async def test_a_false_condition_skips_what_needs_the_step_but_not_what_comes_after(tmp_path):
    workflow = flow(
        {"id": "a", "agent": "w", "when": "has(input.wanted)"},
        {"id": "b", "agent": "w", "needs": "a"},
        {"id": "c", "agent": "w", "after": "b"},
    )
    run = await run_once(tmp_path, workflow, worker("w"))
    assert statuses(run) == {"a": "skipped", "b": "skipped", "c": "succeeded"}
    assert not run.envelope.outcome.degraded


@pytest.mark.parametrize("keys", [{"when": "input.gone"}, {"input": "1"}, {"each": "input"}])
async def test_an_expression_that_cannot_be_evaluated_fails_its_step(tmp_path, keys):
    run = await run_once(tmp_path, flow({"id": "a", "agent": "w", **keys}), w := worker("w"))
    assert "could not be evaluated" in run.envelope.problem.detail
    assert w.calls == []


async def test_evidence_flows_through_and_is_checked_again(tmp_path):
    def agents():
        workflow = flow(
            {"id": "a", "agent": "cites"},
            {"id": "b", "agent": "w"},
            output={"whole": "steps.a.payload", "other": "steps.b.payload"},
        )
        return (
            workflow,
            ScriptedAgent("cites", citing(MIT), grounding_mode="retrieval"),
            worker("w"),
        )

    run = await run_once(tmp_path / "a", *agents(), sources=SOURCES)
    assert run.document["evidence"] == [evidence(MIT)]
    assert [(c.source_id, c.status, c.retrieval) for c in run.envelope.checks.sources] == [
        ("MIT", "verified", "claimed")
    ]
    profile = permitting(flow={"sources": []}, cites={}, w={})
    run = await run_once(tmp_path / "b", *agents(), sources=SOURCES, profile=profile)
    assert [finding.rule for finding in run.envelope.checks.grounding] == ["S3"]


async def test_a_workflow_cannot_cite_a_record_that_no_step_released(tmp_path):
    workflow = flow({"id": "a", "agent": "w"}, output={"grounded_on": "[input.cite]"})
    request = job(cite=reference(MIT, snapshot_ref="licences:1"))
    run = await run_once(tmp_path, workflow, worker("w"), request=request, sources=SOURCES)
    assert [finding.rule for finding in run.envelope.checks.grounding] == ["D2"]


async def test_a_step_over_budget_is_never_called(tmp_path):
    workflow = flow(
        *({"id": f"s{n}", "agent": "dear"} for n in range(3)),
        prices={"dear": "0.04"},
        gates={"cost": "0.1"},
    )
    run = await run_once(tmp_path, workflow, dear := worker("dear"))
    assert (len(dear.calls), run.envelope.problem.slug) == (2, "gate-closed")
    (gate,) = steps_of(run)["s2"]["receipts"][0]["gates"]
    assert gate.items() >= {"open": False, "value": "0.04", "committed": "0.08"}.items()
    assert "0.08 is committed, and the limit is 0.1" in run.envelope.problem.detail
    assert run.envelope.workflow["charged"] == {"amount": "0.08", "currency": "EUR"}


@pytest.mark.parametrize(
    ("terms", "gates", "said"),
    [({"risk": 0.8}, {"risk": 0.5}, "risk is 0.8"), ({"models": ["m"]}, {"cost": 9}, "is unknown")],
)
async def test_too_much_risk_or_an_unknown_cost_closes_a_gate(tmp_path, terms, gates, said):
    workflow = flow({"id": "a", "agent": "w"}, gates=gates)
    run = await run_once(tmp_path, workflow, w := worker("w"), profile=permitting(flow={}, w=terms))
    assert said in run.envelope.problem.detail
    assert w.calls == []


@pytest.mark.parametrize(
    ("said", "gate"),
    [
        ({"n": 42, "confidence": 0.4}, "confidence"),
        ({"n": 42}, "confidence"),
        ({"n": 42, "confidence": 7}, "confidence"),
        ({"n": "Secret", "confidence": 1.0}, "verification"),
    ],
)
async def test_no_side_effect_follows_an_answer_that_a_gate_stopped(tmp_path, said, gate):
    workflow = flow(
        {"id": "a", "agent": "w", "gates": {"confidence": 0.7}, "verify": [RIGHT]},
        {"id": "b", "agent": "act", "needs": "a", "side_effect": True},
    )
    run = await run_once(tmp_path, workflow, worker("w", said), act := worker("act"))
    assert f"the {gate} gate closed" in run.envelope.problem.detail
    assert act.calls == []
    assert "Secret" not in json.dumps(run.document)


async def test_findings_go_back_and_every_try_is_recorded_and_paid_for(tmp_path):
    learner = worker("w", lambda asked: {"n": 42 if asked["fix"] else "x"})
    schema = {"properties": {"n": {"type": "integer"}}}
    step = {"id": "a", "agent": "w", "tries": 3, "verify": [{"json_schema": schema}, RIGHT]}
    workflow = flow(step | {"input": {"fix": "findings"}}, prices={"w": "0.5"})
    run = await run_once(tmp_path, workflow, learner)
    assert [r["verdict"] for r in steps_of(run)["a"]["receipts"]] == ["gate-closed", "passed"]
    first, second = sent(learner.calls[1])["fix"]
    assert (first.startswith("/payload/n"), second) == (True, "n is not the answer")
    assert run.envelope.workflow["charged"]["amount"] == "1"


async def test_all_steps_draw_on_one_budget_of_retries(tmp_path):
    step = {"agent": "w", "tries": 5, "verify": [RIGHT], "optional": True}
    workflow = flow(*({"id": f"s{n}", **step} for n in range(4)), retries=3)
    run = await run_once(tmp_path, workflow, w := worker("w", {"n": 0}))
    assert (len(w.calls), run.envelope.workflow["retries"]) == (4 + 3, 3)


@pytest.mark.parametrize(("idempotent", "calls"), [(False, 1), (True, 3)])
async def test_a_call_that_may_have_acted_is_repeated_only_if_harmless(tmp_path, idempotent, calls):
    w = worker("w", broken, idempotent=idempotent)
    await run_once(tmp_path, flow({"id": "a", "agent": "w", "tries": 3}), w)
    assert len(w.calls) == calls


async def test_a_judge_s_reasons_reach_a_plain_agent(tmp_path):
    writer = ScriptedAgent("writer", "draft", "better")
    judge = ScriptedAgent("judge", "Object: too short", "pass")
    step = {"id": "a", "agent": "writer", "input": {"message_text": "'Write'"}, "tries": 2}
    workflow = flow(
        step | {"verify": [{"judge": "judge"}]}, output={"text": "steps.a.payload.message_text"}
    )
    run = await run_once(tmp_path, workflow, writer, judge)
    assert (run.envelope.payload["text"], len(run.envelope.children)) == ("better", 4)
    assert writer.calls[1].message["parts"][0]["text"].endswith("- too short")


async def test_python_verifiers_are_entry_points_and_one_that_raises_objects(tmp_path, monkeypatch):
    (info := tmp_path / "checks-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: checks\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{critique.GROUP}]\neven = own_checks:even\n")
    (tmp_path / "own_checks.py").write_text("def even(p, sent): return ['odd'] * (p['n'] % 2)")
    monkeypatch.syspath_prepend(tmp_path)
    step = {"agent": "w", "optional": True, "verify": [{"python": "even"}]}
    given = {"even": "2", "odd": "3", "raises": "null"}
    workflow = flow(*({"id": name, "input": {"n": n}, **step} for name, n in given.items()))
    run = await run_once(tmp_path / "runs", workflow, worker("w", lambda asked: {"n": asked["n"]}))
    assert statuses(run) == {"even": "succeeded", "odd": "failed", "raises": "failed"}


def pool_of(*members, **more):
    step = {"id": "a", "pool": {"members": list(members)}, "verify": [RIGHT], **more}
    return flow(step, output={"by": "steps.a.agent"})


async def test_confidence_with_a_wrong_answer_gains_nothing_even_after_a_restart(tmp_path):
    boaster, meek = worker("boaster", {"n": 0, "confidence": 1.0}), worker("meek", {"n": 0})
    agents = pool_of("boaster", "meek", "right"), boaster, meek, worker("right", {"n": 42})
    for _ in range(2):
        async with make_conductor(tmp_path, *agents) as conductor:
            runs = [await conductor.invoke(job()) for _ in range(5)]
            assert all([await replays(conductor, run) for run in runs])
            pulls = [entry.body["pull"] for _, entry in await conductor.parts.store.scan("pull")]
    assert [(p["member"], p["quality"]) for p in pulls[:2]] == [("boaster", 0), ("meek", 0)]
    assert (len(boaster.calls), len(meek.calls), len(agents[3].calls)) == (1, 1, 8)


async def test_a_verified_correction_lowers_a_member_s_standing_until_it_is_retired(tmp_path):
    agents = (
        pool_of("one", "two"),
        worker("one", {"n": 42}),
        worker("two", {"n": 42, "confidence": 0.6}),
    )
    async with make_conductor(tmp_path, *agents) as conductor:
        first, _ = await conductor.invoke(job()), await conductor.invoke(job())
        for action, expected in (("verify", "two"), ("retire", "one")):
            facts = {"action": action, "id": "f", "about": first.id}
            await conductor.parts.store.append(Draft("feedback-step", None, facts, {}))
            assert (await conductor.invoke(job())).envelope.payload["by"] == expected


async def test_a_pool_passes_over_an_open_breaker_and_tries_another_after_a_failure(tmp_path):
    tripped, wrong = worker("tripped"), worker("wrong", {"n": 0})
    tripped.health = "open"
    agents = pool_of("tripped", "wrong", "right", tries=2), tripped, wrong
    run = await run_once(tmp_path, *agents, worker("right", {"n": 42}))
    assert (run.envelope.payload["by"], tripped.calls, len(wrong.calls)) == ("right", [], 1)


async def test_a_model_step_is_reserved_at_its_most_and_charged_what_it_used(tmp_path):
    (tmp_path / "model.py").write_text(
        "def ask(body): return {'choices': [{'finish_reason': 'stop', 'message': {'role': "
        "'assistant', 'content': '{\"n\": 42}'}}], "
        "'usage': {'prompt_tokens': 10, 'completion_tokens': 5}}"
    )
    price = {"input_per_million": 1000, "output_per_million": 1000, "currency": "EUR", "version": 1}
    target = {"name": "m", "transport": "python", "boundary": "local", "callable": "model.py:ask"}
    (models := tmp_path / "models.yaml").write_text(
        json.dumps({"targets": [target | {"price": price}]})
    )
    step = {"model": "m", "input": {"message_text": "'Go'"}}
    workflow = flow(
        {"id": "small", "max_tokens": 10, **step},
        {"id": "large", "max_tokens": 4000, "optional": True, **step},
        gates={"cost": 3},
        output={"n": "steps.small.payload.data.n"},
    )
    profile = permitting(flow={"models": ["m"]})
    run = await run_once(tmp_path / "runs", workflow, profile=profile, models=models)
    (receipt,) = steps_of(run)["small"]["receipts"]
    assert (receipt["model"], receipt["tokens"], receipt["cost"]) == ("m", 15, "0.015")
    assert "the cost gate closed" in steps_of(run)["large"]["why"]
    assert (run.envelope.payload["n"], run.envelope.usage["model_calls"]) == (42, 1)


def vote(**rules):
    step = {"id": "v", "consensus": {"members": ["a", "b", "c"], "choice": "payload.pick", **rules}}
    return flow(step, output="steps.v.payload")


async def test_a_vote_keeps_its_dissent(tmp_path):
    voters = [worker(name, {"pick": pick}) for name, pick in zip("abc", "xxy", strict=True)]
    run = await run_once(tmp_path, vote(), *voters)
    assert run.envelope.payload["choice"] == "x"
    assert run.envelope.payload["dissent"] == [{"agent": "c", "choice": "y"}]
    (decision,) = steps_of(run)["v"]["decisions"]
    assert decision["dissent"] == [{"agent": "c", "choice_hash": content_hash("y")}]


@pytest.mark.parametrize(
    ("rules", "status", "why"),
    [({}, "abstained", "tie"), ({"quorum": 3, "undecided": "refer"}, "referred", "too few")],
)
async def test_a_tie_or_a_missed_quorum_abstains_or_refers(tmp_path, rules, status, why):
    voters = worker("a", {"pick": "x"}), worker("b", {"pick": "y"}), worker("c", broken)
    run = await run_once(tmp_path, vote(**rules), *voters)
    assert (run.envelope.outcome.status, run.envelope.payload) == (status, None)
    assert why in run.envelope.outcome.statement


@pytest.mark.parametrize(("goal", "to"), [("which license fits?", "licences"), ("zzz", None)])
async def test_a_goal_picks_a_workflow_or_abstains_naming_the_candidates(tmp_path, goal, to):
    examples = {"licences": "Which licence fits my data?", "storage": "Where can I store files?"}
    flows = [flow({"id": "a", "agent": "w"}, name=n, examples=[e]) for n, e in examples.items()]
    step = {"id": "r", "route": {"goal": "input.goal", "among": list(examples)}}
    agents = flow(step, output={"to": "steps.r.agent"}), *flows, worker("w")
    profile = {**PERMISSIVE, "max_delegation_depth": 2}
    run = await run_once(tmp_path, *agents, request=job(goal=goal), profile=profile)
    if to:
        assert run.envelope.payload["to"] == to
    else:
        assert run.envelope.outcome.status == "abstained"
        assert all(name in run.envelope.outcome.statement for name in examples)


class Crowd:
    """Counts the calls that are under way at once. The first wait until `full` have come."""

    def __init__(self, full):
        self.now = self.most = 0
        self.full = full

    async def __call__(self, asked):
        self.now += 1
        self.most = max(self.most, self.now)
        await until(lambda: self.most >= self.full)
        await asyncio.sleep(0.002)
        self.now -= 1
        return {"n": asked["n"] + 1}


async def test_a_chain_of_50_steps_runs_on_a_server_with_one_slot(tmp_path):
    steps = [
        {
            "id": f"s{n}",
            "agent": "w",
            "needs": f"s{n - 1}",
            "input": {"n": f"steps.s{n - 1}.payload.n"},
        }
        for n in range(1, 50)
    ]
    workflow = flow({"id": "s0", "agent": "w"}, *steps, output={"n": "steps.s49.payload.n"})
    agents = workflow, worker("w", crowd := Crowd(1))
    run = await run_once(tmp_path, *agents, request=job(n=0), max_concurrency=1)
    assert (run.envelope.payload["n"], crowd.most) == (50, 1)


@pytest.mark.parametrize(
    ("parallel", "agent", "server", "most"),
    [(8, 128, 1024, 8), (200, 5, 1024, 5), (200, 128, 7, 7)],
)
async def test_a_fan_out_of_200_keeps_to_the_tightest_limit(
    tmp_path, parallel, agent, server, most
):
    step = {"id": "all", "agent": "w", "each": "input.items", "input": {"n": "item"}}
    workflow = flow(step, max_parallel=parallel, output={"n": "steps.all.items.map(p, p.n)"})
    agents = workflow, worker("w", crowd := Crowd(most), max_concurrency=agent)
    request = job(items=list(range(200)))
    run = await run_once(tmp_path, *agents, request=request, max_concurrency=server)
    assert (run.envelope.payload["n"], crowd.most) == (list(range(1, 201)), most)


async def test_the_profile_can_bound_a_workflow_s_children(tmp_path):
    workflow = flow({"id": "all", "agent": "w", "each": "[1, 2, 3]"})
    profile = permitting(flow={"max_children": 2}, w={})
    run = await run_once(tmp_path, workflow, w := worker("w"), profile=profile)
    assert (len(w.calls), run.envelope.problem.slug) == (2, "budget-exceeded")


async def test_denied_steps_count_once_towards_the_denial_circuit(tmp_path):
    workflow = flow({"id": "all", "agent": "w", "each": "[1, 2, 3, 4, 5]", "tries": 3})
    async with make_conductor(
        tmp_path, workflow, worker("w"), profile=permitting(flow={})
    ) as conductor:
        runs = [await conductor.invoke(job(), STEWARD) for _ in range(4)]
    assert [r.envelope.problem.slug for r in runs] == ["agent-not-permitted"] * 3 + ["circuit-open"]
    assert {r["verdict"] for r in steps_of(runs[2])["all"]["receipts"]} == {"agent-not-permitted"}


async def test_cancelling_reaches_the_running_steps_and_starts_no_more(tmp_path):
    slow = ScriptedAgent("slow", 600, grounding_mode="input_only")
    workflow = flow({"id": "a", "agent": "slow"}, {"id": "b", "agent": "w", "needs": "a"})
    async with make_conductor(tmp_path, workflow, slow, w := worker("w")) as conductor:
        told = []
        running = asyncio.create_task(conductor.invoke(job(), watch=told.append))
        await until(lambda: slow.calls)
        owner = owner_of(conductor.parts.store.keys, TEST_PRINCIPAL)
        await conductor.parts.recovery.cancel(owner, told[0].record.id, None)
        run = await running
        await until(lambda: slow.cancelled)
        child = await conductor.read(run.envelope.children[0])
    assert (run.state, child.state, w.calls) == ("canceled", "canceled", [])
    assert [u.message["parts"][0]["text"] for u in told if isinstance(u, Progress)] == [
        "a: started"
    ]


async def test_a_workflow_s_deadline_ends_its_steps(tmp_path):
    slow = ScriptedAgent("slow", 600, grounding_mode="input_only")
    async with make_conductor(
        tmp_path, flow({"id": "a", "agent": "slow"}, timeout_s=0.3), slow
    ) as c:
        assert (await c.invoke(job())).envelope.problem.slug == "agent-timeout"


async def test_replay_notices_an_output_that_is_not_the_recorded_one(tmp_path):
    def reply(call):
        return account([the_input(call)], n=42)

    agent = ScriptedAgent("w", reply, grounding_mode="input_only")
    workflow = flow({"id": "a", "agent": "w", "verify": [RIGHT]}, output={"n": "steps.a.payload.n"})
    async with make_conductor(tmp_path, workflow, agent) as conductor:
        run, store = await conductor.invoke(job()), conductor.parts.store

        class Altered:
            holder = store.holder

            async def entries(self, name):
                entries = await store.entries(name)
                entries[-1].body["envelope"]["payload"]["n"] = 41
                return entries

        done = await replay(Altered(), await Record.load(store, run.id))
    assert "a#1/receipt" in done.differences
    assert "result_hash" in done.differences
