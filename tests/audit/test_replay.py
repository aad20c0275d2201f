"""Stored runs, judged again."""

import asyncio
import json
import shutil

import pytest
import yaml
from support.accounts import ISC, MIT, REF, account, ask, citing, say, the_input
from support.parts import make_conductor
from support.processes import Deployment

from dd_harness import Principal, Request
from dd_harness.audit.replay import Replayer
from dd_harness.checks import citations
from dd_harness.conductor import pipeline
from dd_harness.domain.profile import Profile
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query
from dd_harness.testing import PERMISSIVE, TEST_PRINCIPAL, ScriptedAgent
from dd_sdk import content_hash

SOURCES = {REF: {"records": [MIT, ISC, {"id": "L-1"}], "id_pattern": r"L-\d+"}}
STEWARD = Principal("urn:steward", "Steward", roles=frozenset({"steward"}))


def rule(when, then="deny", **more):
    return {"id": when, "when": when, "then": then, "reason": "Because.", **more}


async def replayed(conductor, runs, run, **changes):
    other = (
        Profile.model_validate(conductor.parts.snapshot.profile.document | changes)
        if changes
        else None
    )
    record = await Record.load(conductor.parts.store, run.id)
    return await Replayer(conductor.parts.store, (), runs).replay(record, other)


async def test_every_kind_of_ending_replays_to_the_same_verdicts_with_no_call(tmp_path):
    forged = citing({**MIT, "name": "Forged"})
    replies = citing(MIT, n=30.0), forged, citing(MIT, n=40), citing(MIT, n=90), {"result": 7}
    agents = [
        ScriptedAgent("agent", *replies, RuntimeError("down"), grounding_mode="retrieval"),
        ScriptedAgent("plain", "See L-1", "See L-2", "fine"),
        ScriptedAgent("guarded", "done"),
        ScriptedAgent("guard", "pass", "pass", "object", "pass", "object"),
        ScriptedAgent("unlisted", "done"),
        ScriptedAgent("scarce", "done"),
    ]
    guards = [{"agent": "guard", "on": stage} for stage in ("input", "output")]
    profile = {
        **PERMISSIVE,
        "agents": {
            **dict.fromkeys(["agent", "plain", "scarce"], "advise"),
            "guarded": {"action_class": "advise", "guards": guards},
        },
        "denial_circuit": {"enabled": True},
        "budgets": [{"per": "agent", "window": "month", "calls": 0, "agents": ["scarce"]}],
        "rules": [
            rule("now.getFullYear() > 2000", mode="observe"),
            rule("input.message_text == 'no'", agents=["plain"]),
            rule("input.message_text == 'ask'", "refer", agents=["plain"]),
            rule("payload.n > 50", on="result", agents=["agent"]),
            rule("payload.n > 35", "refer", on="result", agents=["agent"]),
        ],
    }
    requests = [
        *[ask()] * 6,
        *(say(text, "plain") for text in ("x", "x", 7, "ask", "no", "no", "no", "x")),
        *(say("x", name) for name in ("guarded", "guarded", "guarded", "unlisted", "scarce")),
    ]
    async with make_conductor(tmp_path, *agents, profile=profile, sources=SOURCES) as conductor:
        for request in requests:
            await conductor.invoke(request)
        store, calls = conductor.parts.store, [len(agent.calls) for agent in agents]
        rows = await store.runs(Query(), limit=100)
        done = [await replayed(conductor, tmp_path, row) for row in rows]
        assert [len(agent.calls) for agent in agents] == calls
        assert await store.runs(Query(), limit=100) == rows
    assert [(d.agent_id, d.differences, d.notes) for d in done if d.result != "same"] == []
    assert {d.replayed.outcome for d in done} == {
        *("succeeded", "grounding-violation", "agent-error", "referred-request", "referred-result"),
        *("policy-denied", "input-not-accepted", "circuit-open", "agent-not-permitted"),
        "budget-exceeded",
    }
    guarded = [d.notes for d in done if d.agent_id == "guarded"]
    assert guarded == [["guards' judgements are taken as recorded"]] * 3


@pytest.mark.parametrize(("decision", "state"), [("approve", "completed"), ("reject", "rejected")])
@pytest.mark.parametrize("on", ["request", "result"])
async def test_a_reviewed_run_replays_each_of_its_attempts(tmp_path, on, decision, state):
    profile = {**PERMISSIVE, "rules": [rule("true", "refer", on=on)]}
    async with make_conductor(tmp_path, ScriptedAgent("agent", "done"), profile=profile) as c:
        run = await c.invoke(say("x"))
        await c.parts.reviews.decide(run.id, STEWARD, decision, "Seen.")
        async with asyncio.timeout(30):
            while (await c.read(run.id)).state != state:
                await asyncio.sleep(0.01)
        assert (await replayed(c, tmp_path, run)).result == "same"
        freer = await replayed(c, tmp_path, run, rules=[])
    now = "admitted" if on == "request" else "succeeded"
    assert freer.differences == [f"outcome: was referred-{on}, is now {now}"]


async def test_a_parent_and_the_run_that_it_delegated_replay(tmp_path):
    async def delegating(call):
        child = await call.grant.delegate("child", say("x").input)
        named = {"source_id": f"invocation:{child['invocation_id']}"}
        named["content_hash"] = content_hash(child)
        return account([named, the_input(call)], [named, the_input(call)])

    agents = (
        ScriptedAgent("agent", delegating, grounding_mode="delegation"),
        ScriptedAgent("child", "done"),
    )
    async with make_conductor(tmp_path, *agents) as conductor:
        assert (await conductor.invoke(ask())).envelope.problem is None
        child, parent = await conductor.parts.store.runs(Query())
        assert [(await replayed(conductor, tmp_path, r)).result for r in (child, parent)] == [
            "same"
        ] * 2
        stricter = await replayed(conductor, tmp_path, child, max_delegation_depth=0)
    assert stricter.differences == ["outcome: was succeeded, is now policy-denied"]


async def test_a_check_that_has_changed_shows_as_a_difference(tmp_path, monkeypatch):
    agent = ScriptedAgent("agent", "See L-2")
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        run = await conductor.invoke(say("x"))
        others = [rule for rule in pipeline.RULES if rule is not citations.identifiers_exist]
        monkeypatch.setattr(pipeline, "RULES", others)
        done = await replayed(conductor, tmp_path, run)
    assert done.result == "differs"
    assert done.differences[0] == "outcome: was grounding-violation, is now succeeded"
    assert done.differences[1].startswith("findings: was T1")


@pytest.mark.parametrize(
    ("changes", "now"),
    [
        ({"version": "2", "rules": [rule("true", mode="observe")]}, None),
        ({"agents": {}}, "agent-not-permitted"),
        ({"roles": {}, "rules": [rule("!('admin' in principal.roles)")]}, "policy-denied"),
        ({"rules": [rule("size(evidence) == 1", "refer", on="result")]}, "referred-result"),
        ({"agents": {"agent": {"action_class": "advise", "sources": []}}}, "grounding-violation"),
        (
            {"agents": {"agent": {"action_class": "advise", "witnessed": True}}},
            "grounding-violation",
        ),
        ({"privacy": {"stored": "refuse"}}, "privacy-refused"),
    ],
)
async def test_another_profile_differs_only_where_the_outcome_does(tmp_path, changes, now):
    agent = ScriptedAgent("agent", citing(MIT, by="ada@example.org"), grounding_mode="retrieval")
    profile = {**PERMISSIVE, "roles": {"admin": [TEST_PRINCIPAL.id]}}
    async with make_conductor(tmp_path, agent, profile=profile, sources=SOURCES) as conductor:
        done = await replayed(conductor, tmp_path, await conductor.invoke(ask()), **changes)
    assert done.differences == ([f"outcome: was succeeded, is now {now}"] if now else [])


async def test_what_cannot_be_replayed_is_said_and_never_passed(tmp_path):
    agents = (
        ScriptedAgent("agent", citing(MIT), grounding_mode="retrieval"),
        ScriptedAgent("plain", "Write to ada@example.org", "fine"),
    )
    profile = {**PERMISSIVE, "privacy": {"stored": "redact"}}
    async with make_conductor(tmp_path, *agents, profile=profile, sources=SOURCES) as conductor:

        async def why(run, **changes):
            done = await replayed(conductor, tmp_path, run, **changes)
            return done.notes[0] if done.result == "unreplayable" else done.result

        texts = "x", "I am bob@example.org", "x", "x"
        answer, question, clean, erased = [await conductor.invoke(say(t, "plain")) for t in texts]
        cites, refused = await conductor.invoke(ask()), await conductor.invoke(say("x"))
        await erase(
            conductor.parts.store, tmp_path, Erasure(run=erased.id, reason="r"), TEST_PRINCIPAL
        )
        assert "privacy gate" in await why(answer)
        assert "privacy gate" in await why(question)
        assert await why(erased) == "it is erased"
        assert await why(clean) == await why(cites) == "same"
        terms = {"action_class": "advise", "guards": [{"agent": "new", "on": "output"}]}
        assert "'new' never judged" in await why(clean, agents={"plain": terms})
        shutil.rmtree(tmp_path / "cache")
        assert "'licences:1'" in await why(cites)
        assert "not at hand" in await why(clean)
        assert await why(refused) == "same"


def test_the_command_replays_one_run_or_a_range_under_a_new_profile(tmp_path, cli):
    deployment = Deployment(tmp_path, profile={"agents": {"agent": "advise"}}, sources=SOURCES)

    async def fill():
        agent = ScriptedAgent("agent", citing(MIT), grounding_mode="retrieval")
        files = {"profile": tmp_path / "profile.yaml", "sources": tmp_path / "sources.yaml"}
        async with make_conductor(deployment.runs, agent, **files) as conductor:
            asked = (Request("agent", {"schema_class": "Question", "gb": gb}) for gb in (50, 1, 70))
            return [await conductor.invoke(request) for request in asked]

    early, small, large = asyncio.run(fill())
    shutil.rmtree(deployment.runs / "cache")  # so the source is found by its hash
    new = yaml.safe_load((tmp_path / "profile.yaml").read_text())
    deployment.write("new.yaml", new | {"rules": [rule("input.gb > 10")]})
    deployment.write("profile.yaml", new | {"agents": {}})  # the stored one counts

    one = cli("runs", "replay", small.id, DD_CONFIG=deployment.config)
    assert (one.code, "the same" in one.out) == (0, True)
    ranged = "runs", "replay", "--profile", tmp_path / "new.yaml", "--since", small.started
    listed = cli(*ranged, "--until", "2999-01-01", DD_CONFIG=deployment.config)
    assert listed.code == 1
    assert [run.id in listed.out for run in (early, small, large)] == [False, False, True]
    assert "was succeeded, is now policy-denied" in listed.out
    assert "1 the same, 1 different, 0 that cannot" in listed.err
    shutil.rmtree(deployment.runs / "cache")
    deployment.write("sources.yaml", {"sources": []})
    lost = cli("runs", "replay", small.id, "--json", DD_CONFIG=deployment.config)
    assert (lost.code, json.loads(lost.out)["result"]) == (1, "unreplayable")
    unknown = cli("runs", "replay", "nothing", DD_CONFIG=deployment.config)
    assert (unknown.code, "no run with the id" in unknown.err) == (2, True)
