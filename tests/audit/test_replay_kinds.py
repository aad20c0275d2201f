"""Each kind of run replays as it went. `conftest.py` also replays what other tests leave behind."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from checks.test_identifiers import Speaking, message
from support.accounts import MIT, SOURCES, account, ask, citing, evidence, say, the_input
from support.parts import make_conductor
from support.replaying import false_alarms

from dd_harness import Request
from dd_harness.audit.replay import Replayer
from dd_harness.checks import answers, citations
from dd_harness.domain.events import Status
from dd_harness.domain.profile import Profile
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query
from dd_harness.sources.table import Source
from dd_harness.testing import PERMISSIVE, TEST_PRINCIPAL, ScriptedAgent

ADDRESS = "Write to ada@example.org"


async def replays(conductor, runs, agent, **changes):
    other = changes and Profile.model_validate(conductor.parts.snapshot.profile.document | changes)
    [row] = await conductor.parts.store.runs(Query(agent=agent))
    record = await Record.load(conductor.parts.store, row.id)
    return await Replayer(conductor.parts.store, (), runs).replay(record, other or None)


@pytest.mark.parametrize(
    ("release", "slug"), [(None, "release-required"), ("r1", "release-mismatch")]
)
async def test_a_call_that_no_release_covered(tmp_path, release, slug):
    async with make_conductor(tmp_path, ScriptedAgent("agent", "done")) as conductor:
        strict = replace(conductor.parts.snapshot, require_release=True, release=release)
        await conductor.invoke(say("x"), snapshot=strict)
        own = await replays(conductor, tmp_path, "agent")
        other = await replays(conductor, tmp_path, "agent", version="2")
    assert (own.result, other.result, own.replayed.outcome) == ("same", "same", slug)


def delegating(reply, question=None, **options):
    async def parent(call):
        await call.grant.delegate("child", (question or say("x")).input)
        return account([the_input(call)])

    outside = ScriptedAgent("agent", parent, grounding_mode="delegation", boundary="external")
    return outside, ScriptedAgent("child", reply, **options)


@pytest.mark.parametrize(
    ("action", "outcome"), [("refuse", "privacy-refused"), ("redact", "succeeded")]
)
@pytest.mark.parametrize("kind", ["plain", "contract"])
async def test_a_child_whose_answer_goes_to_an_external_parent(tmp_path, kind, action, outcome):
    agents = delegating(ADDRESS)
    if kind == "contract":
        agents = delegating(citing(MIT, advice=ADDRESS), ask(), grounding_mode="retrieval")
    profile = {**PERMISSIVE, "privacy": {"external": action}}
    async with make_conductor(tmp_path, *agents, profile=profile, sources=SOURCES) as conductor:
        await conductor.invoke(ask())
        done = await replays(conductor, tmp_path, "child")
        assert (done.result, done.replayed.outcome) == ("same", outcome)
        opposite = {"external": "redact" if action == "refuse" else "refuse"}
        done = await replays(conductor, tmp_path, "child", privacy=opposite)
        assert done.result == "unreplayable"


async def test_a_new_profile_s_gate_before_an_external_parent_is_tried(tmp_path):
    async with make_conductor(tmp_path, *delegating(ADDRESS)) as conductor:
        await conductor.invoke(ask())
        done = await replays(conductor, tmp_path, "child", privacy={"external": "refuse"})
    assert done.differences == ["outcome: was succeeded, is now privacy-refused"]


async def test_a_child_whose_redacted_answer_would_break_a_check_is_no_alarm(tmp_path):
    def quoting(call):
        return account([the_input(call, quote=ADDRESS)])

    asked = Request("child", {"schema_class": "Question", "text": ADDRESS})
    agents = delegating(quoting, asked, grounding_mode="none")
    profile = {**PERMISSIVE, "privacy": {"external": "redact"}}
    async with make_conductor(tmp_path, *agents, profile=profile) as conductor:
        await conductor.invoke(ask())
        done = await replays(conductor, tmp_path, "child")
    assert (done.recorded.outcome, done.result, done.differences) == (
        "succeeded",
        "unreplayable",
        [],
    )


async def test_rules_read_the_parts_as_an_external_agent_was_sent_them(tmp_path):
    rule = {"id": "r", "when": "parts[0].data.to.contains('@')", "then": "deny", "reason": "No."}
    profile = {**PERMISSIVE, "privacy": {"external": "redact"}, "rules": [rule]}
    parts = [{"text": "x"}, {"data": {"to": "ada@example.org"}}]
    agent = ScriptedAgent("agent", "done", boundary="external")
    async with make_conductor(tmp_path, agent, profile=profile) as conductor:
        await conductor.invoke(say("x", message={"messageId": "m", "parts": parts}))
        done = await replays(conductor, tmp_path, "agent")
    assert (done.result, done.replayed.outcome) == ("same", "succeeded")


@pytest.mark.parametrize(("on", "result"), [("request", "same"), ("result", "unreplayable")])
async def test_an_evaluation_that_would_have_been_referred(tmp_path, on, result):
    rule = {"id": "r", "when": "true", "on": on, "then": "refer", "reason": "Look."}
    agent, profile = ScriptedAgent("agent", "done"), {**PERMISSIVE, "rules": [rule]}
    async with make_conductor(tmp_path, agent, profile=profile) as conductor:
        await conductor.invoke(say("x"), replace(TEST_PRINCIPAL, evaluation="e1"))
        assert (await replays(conductor, tmp_path, "agent")).result == result


async def test_an_older_ledger_s_altered_record_that_says_verified(tmp_path, monkeypatch):
    reply = citing(MIT)
    reply["result"]["evidence"] = [evidence(MIT, content={**MIT, "osi": False})]
    agent = ScriptedAgent("agent", reply, grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        with monkeypatch.context() as older:
            older.setattr(citations, "OF_CONTENT", ())
            run = await conductor.invoke(ask())
        assert run.envelope.checks.sources[0].status == "verified"
        audited = await conductor.read(run.id, replace(TEST_PRINCIPAL, roles={"auditor"}))
        assert audited.withheld["sources"][0]["status"] == "mismatch"
        assert (await replays(conductor, tmp_path, "agent")).result == "same"


async def test_an_older_ledger_s_answer_with_a_line_for_each_piece(tmp_path, monkeypatch):
    agent = Speaking([Status("completed", message({"text": "Use "}, {"text": "CC0."}))])
    async with make_conductor(tmp_path, agent) as conductor:
        with monkeypatch.context() as older:
            older.setattr(answers, "answer_text", lambda _: "Use \nCC0.")
            await conductor.invoke(say("x"))
        assert (await replays(conductor, tmp_path, "agent")).result == "same"


async def test_the_first_release_s_ledger(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/deployment", tmp_path / "v1")
    assert await false_alarms([tmp_path]) == []


async def test_the_suite_s_own_replay_notices_a_check_that_has_changed(tmp_path, monkeypatch):
    agent = ScriptedAgent("agent", citing(MIT), grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        await conductor.invoke(ask())
    monkeypatch.setattr(Source, "get", lambda *_: None)
    [alarm] = await false_alarms([tmp_path])
    assert "was MIT verified, is now MIT missing" in alarm
