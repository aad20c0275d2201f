"""What a run says of the runs below it, and what its hashes and keys give away."""

import json
from dataclasses import replace

import pytest
from support.accounts import account, ask, say, the_input
from support.stewards import ADA, APPROVAL, SAM, office
from support.workflows import flow, job, worker

from dd_harness import Request
from dd_harness.base.errors import Refused
from dd_harness.domain.events import AgentFailed
from dd_harness.domain.failure import Failure
from dd_harness.testing import ScriptedAgent
from dd_sdk import content_hash

ADDRESS = "ada@uni-x.org"
QUESTION = {"schema_class": "Question", "text": "?"}
REDACTING = {"privacy": {"stored": "redact"}}


async def test_an_agent_that_says_it_did_nothing_has_acted_if_it_delegated(tmp_path):
    async def overloaded(call):
        await call.grant.delegate("helper", QUESTION)
        return AgentFailed(Failure("agent-unavailable", "HTTP 503"))

    lead = ScriptedAgent("lead", overloaded, grounding_mode="delegation")
    async with office(tmp_path, lead, worker("helper")) as staff:
        problem = (await staff.call(ask("lead"))).document["problem"]
    assert "effect" in problem
    assert not problem["retryable"]


async def test_a_quoted_envelope_does_not_name_the_caller_to_the_agent_above(tmp_path):
    given = {}

    def delegating(name, to):
        async def reply(call):
            child = given[name] = await call.grant.delegate(to, QUESTION)
            cited = {"source_id": f"invocation:{child['invocation_id']}"}
            cited["content_hash"] = content_hash(child)
            return account([the_input(call), cited], [{**cited, "content": child}])

        return ScriptedAgent(name, reply, grounding_mode="delegation")

    agents = delegating("lead", "mid"), delegating("mid", "helper"), worker("helper")
    async with office(tmp_path, *agents) as staff:
        run = await staff.call(ask("lead"))
        named = await staff.conductor.read(given["mid"]["invocation_id"], SAM)
    assert run.state == "completed"
    assert named.document["acting_for"]["principal_id"] == ADA.id
    told = json.dumps(given["lead"])
    assert ADA.id not in told
    assert content_hash(named.document) not in told
    assert content_hash(given["mid"]) in told


async def test_a_step_that_is_cut_off_names_its_workflows_deadline(tmp_path):
    slow = ScriptedAgent("slow", 60, grounding_mode="input_only")
    workflow = flow({"id": "x", "agent": "slow", "input": {}}, timeout_s=0.5)
    async with office(tmp_path, slow, workflow) as staff:
        run = await staff.call(job())
        step = await staff.conductor.read(run.document["children"][0], SAM)
    # The workflow may notice its deadline before the step does.
    assert step.document["problem"]["detail"] in (
        "no answer within the deadline of 'flow', which asked",
        "its parent run ended",
    )


async def test_an_apps_users_are_one_caller_to_the_circuit_breaker(tmp_path):
    agent = ScriptedAgent("agent", "done")
    async with office(tmp_path, agent, apps=[ADA.id]) as staff:
        for user in ("one", "two"):
            await staff.call(who=replace(ADA, id=user, via=ADA))
    assert [call.caller for call in agent.calls] == [ADA.key, ADA.key]


async def test_no_guess_at_a_redacted_input_can_be_tested_against_an_assessment(tmp_path):
    verdict = {"verdict": "approve", "findings": [], "risk": "low", "rationale": "Harmless."}
    judge = ScriptedAgent("judge", json.dumps(verdict), action_class="read")
    assessor = {"agent": "judge", "action_classes": ["advise"]}
    agents = ScriptedAgent("agent", "done"), judge
    async with office(tmp_path, *agents, **APPROVAL, **REDACTING, assessor=assessor) as staff:
        run = await staff.call(say(ADDRESS))
    asked = json.loads(judge.calls[0].message["parts"][0]["text"])
    ledger = "".join(file.read_text() for file in tmp_path.glob("ledger/*/*.jsonl"))
    assert run.document["reviews"][0]["asked_digest"] in ledger
    assert content_hash(asked) not in ledger


async def test_a_key_stored_with_an_early_digest_still_finds_its_run(tmp_path, monkeypatch):
    def early_digest(request, headers=None):
        return content_hash([request.agent_id, request.input, None, None, None])

    def asking(text):
        modes = {"acceptedOutputModes": ["text/plain"]}
        return replace(say(text), idempotency_key="once", options=modes)

    agent = ScriptedAgent("agent", "done")
    async with office(tmp_path, agent, **REDACTING) as staff:
        with monkeypatch.context() as early:
            early.setattr(Request, "digest", early_digest)
            first = await staff.call(asking(ADDRESS))
        assert (await staff.call(asking(ADDRESS))).id == first.id
        with pytest.raises(Refused, match="another request"):
            await staff.call(asking("bob@uni-x.org"))
    assert len(agent.calls) == 1
