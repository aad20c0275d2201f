"""The conductor as a library: the profile, the record, idempotency and limits."""

import asyncio
import json
import uuid
from contextlib import suppress

import pytest
from pydantic import BaseModel
from support.accounts import MIT, REF, SOURCES, ask, citing, say
from support.processes import Deployment

import dd_sdk
from dd_harness import HarnessError, Principal, Refused, Request, Settings, build_conductor
from dd_harness.testing import (
    PERMISSIVE,
    RESTRICTIVE,
    TEST_PRINCIPAL,
    ScriptedAgent,
    in_process,
    make_conductor,
)

OTHER = Principal("urn:other", "Someone else")


class Question(BaseModel):
    text: str


class Answer(dd_sdk.Grounded):
    name: str


@dd_sdk.agent("agent", grounding_mode="retrieval", version="2.1.0")
def namer(question: Question, run: dd_sdk.Run) -> Answer | dd_sdk.Answer:
    if "crash" in question.text:
        raise RuntimeError("Secret cause")
    if "MIT" not in question.text:
        return dd_sdk.abstain("I know only one licence.")
    return Answer(name=MIT["name"], grounded_on=[run.cite(MIT, source_id="MIT", snapshot_ref=REF)])


def question(text):
    return Request("agent", {"schema_class": "Question", "text": text})


def contract(*replies, **more):
    return ScriptedAgent("agent", *replies, grounding_mode="retrieval", **more)


def kinds(runs):
    lines = (
        line for file in runs.rglob("ledger/*/*.jsonl") for line in file.read_bytes().splitlines()
    )
    return [h["kind"] for line in lines if (h := json.loads(line)["header"])["run"]]


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.005)


async def test_an_envelope_names_who_asked_under_what_and_what_was_checked(tmp_path):
    async with make_conductor(tmp_path, in_process(namer), sources=SOURCES) as conductor:
        envelope = (await conductor.invoke(question("MIT"))).envelope
        abstained = (await conductor.invoke(question("GPL"))).envelope
    assert uuid.UUID(envelope.invocation_id).version == 7
    assert (envelope.agent_version, envelope.grounding_mode) == ("2.1.0", "retrieval")
    assert envelope.payload["name"] == "MIT License"
    assert envelope.acting_for.principal_id == TEST_PRINCIPAL.id
    assert envelope.acting_for.assurance == "asserted"
    assert envelope.policy_bundle_ref == "profile:permissive@v1"
    said = {
        "profile_id": "permissive",
        "version": "1",
        "agents": {"agent": {"action_class": "advise"}},
    }
    assert envelope.policy_digest == dd_sdk.content_hash(said)
    assert (abstained.outcome.status, abstained.payload) == ("abstained", None)


async def test_agents_in_the_callers_process_are_subject_to_the_profile(tmp_path):
    deployment = Deployment(tmp_path, profile={"agents": {"agent": "advise"}}, sources=SOURCES)
    settings = Settings.from_env(config=deployment.config)
    async with build_conductor(settings, agents=[namer, ScriptedAgent("other", "hi")]) as conductor:
        assert (await conductor.invoke(question("MIT"))).envelope.outcome.status == "succeeded"
        assert (
            await conductor.invoke(say("hi", "other"))
        ).envelope.problem.slug == "agent-not-permitted"
        with pytest.raises(HarnessError, match="locked by process"):
            build_conductor(settings)


@pytest.mark.parametrize(
    ("profile", "request_", "slug", "detail"),
    [
        (RESTRICTIVE, question("MIT"), "agent-not-permitted", "does not list"),
        (
            {**PERMISSIVE, "agents": {"agent": "deposit"}},
            ask(),
            "action-class-mismatch",
            "'advise'",
        ),
        (PERMISSIVE, say("MIT"), "input-not-accepted", "accepts Question"),
        (PERMISSIVE, Request("agent", {}), "input-not-accepted", "schema_class is missing"),
        (PERMISSIVE, question(7), "input-not-accepted", "/input/text"),
    ],
)
async def test_a_refused_call_is_recorded_and_reaches_no_agent(
    tmp_path, profile, request_, slug, detail
):
    agent = contract(citing(MIT), accepts={"Question": Question.model_json_schema()})
    async with make_conductor(tmp_path, agent, profile=profile) as conductor:
        run = await conductor.invoke(request_)
    assert (run.state, run.envelope.problem.slug) == ("rejected", slug)
    assert detail in run.envelope.problem.detail
    assert (agent.calls, run.envelope.problem.effect, kinds(tmp_path)) == ([], None, ["result"])


@pytest.mark.parametrize(
    ("request_", "slug"),
    [
        (ask("nobody"), "unknown-agent"),
        (question(float("nan")), "invalid-params"),
        (question(2**53), "invalid-params"),
        (question("\ud800"), "invalid-params"),
        (question(object()), "invalid-params"),
        (ask(idempotency_key=""), "invalid-params"),
        (ask(task_id="none"), "task-not-found"),
    ],
)
async def test_a_malformed_request_makes_no_run(tmp_path, request_, slug):
    async with make_conductor(tmp_path, namer) as conductor:
        with pytest.raises(Refused) as refused:
            await conductor.invoke(request_)
    assert (refused.value.slug, kinds(tmp_path)) == (slug, [])


async def test_an_action_that_needs_approval_waits_uncalled_and_silence_rejects_it(tmp_path):
    agent = contract(citing(MIT), action_class="deposit")
    profile = {**PERMISSIVE, "actions_requiring_approval": ["deposit"], "review_expires_s": 0.05}
    async with make_conductor(tmp_path, agent, profile=profile) as conductor:
        waiting = await conductor.invoke(ask())
        await until(lambda: kinds(tmp_path) == ["referral", "result"])
    async with make_conductor(tmp_path, agent, profile=profile) as conductor:
        ended = await conductor.read(waiting.id)
    assert (waiting.envelope.outcome.status, waiting.envelope.outcome.final) == ("referred", False)
    assert (ended.envelope.problem.slug, agent.calls) == ("review-expired", [])
    assert waiting.receipt != ended.receipt


async def test_the_intent_is_on_disk_before_the_agent_hears_and_it_is_not_told_who_asks(tmp_path):
    seen = []
    agent = contract(lambda call: seen.extend(kinds(tmp_path)) or citing(MIT))
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        run = await conductor.invoke(ask())
        assert (seen, kinds(tmp_path)) == (["intent"], ["intent", "result"])
    message = agent.calls[0].message
    assert message["metadata"]["dd.input_ref"] == f"input:{run.id}"
    assert run.envelope.telemetry.trace_id in message["metadata"]["traceparent"]
    assert TEST_PRINCIPAL.id not in json.dumps(message)


async def test_a_pseudonym_is_stable_for_one_caller_and_one_agent(tmp_path):
    one, two = (ScriptedAgent(name, "hi", pseudonym=True) for name in ("one", "two"))
    async with make_conductor(tmp_path, one, two) as conductor:
        for name, caller in (("one", None), ("one", None), ("one", OTHER), ("two", None)):
            await conductor.invoke(say("hi", name), caller)
    names = [call.message["metadata"]["dd.caller"] for call in (*one.calls, *two.calls)]
    assert names[0] == names[1]
    assert len(set(names)) == 3


@pytest.mark.parametrize(
    "reply", ["prose", {}, {"result": {"outcome": {"status": "fine"}}}, citing(MIT, n=2**60)]
)
async def test_nonsense_from_a_contract_agent_is_an_agent_error(tmp_path, reply):
    async with make_conductor(tmp_path, contract(reply), sources=SOURCES) as conductor:
        problem = (await conductor.invoke(ask())).envelope.problem
    assert (problem.slug, problem.effect, problem.retryable) == ("agent-error", "unknown", False)


async def test_an_agent_s_exception_does_not_reach_the_caller(tmp_path):
    async with make_conductor(tmp_path, namer) as conductor:
        run = await conductor.invoke(question("crash"))
    assert run.envelope.problem.slug == "agent-error"
    assert "Secret" not in json.dumps(run.document)


async def test_a_run_is_its_owner_s_and_its_own_tenant_s_overseers_to_read(tmp_path):
    profile = {**PERMISSIVE, "roles": {"steward": ["urn:steward"]}}
    async with make_conductor(tmp_path, namer, profile=profile) as conductor:
        run = await conductor.invoke(question("GPL"))
        assert (await conductor.read(run.id)).document == run.document
        assert (
            await conductor.read(run.id, Principal("urn:steward", "S"))
        ).document == run.document
        assert await conductor.read(run.id, Principal("urn:steward", "S", tenant="other")) is None
        assert await conductor.read(run.id, OTHER) is None


async def test_an_idempotency_key_gives_one_run_to_its_principal(tmp_path):
    agent = ScriptedAgent("agent", [0.05, "done"])
    same = say("once", idempotency_key="k")
    async with make_conductor(tmp_path, agent) as conductor:
        runs = await asyncio.gather(*(conductor.invoke(same) for _ in range(20)))
        assert (len({run.receipt for run in runs}), len(agent.calls)) == (1, 1)
        assert (await conductor.invoke(same, OTHER)).id != runs[0].id
        with pytest.raises(Refused) as refused:
            await conductor.invoke(say("twice", idempotency_key="k"))
        with pytest.raises(Refused) as elsewhere:
            await conductor.invoke(say("once", idempotency_key="k", context_id="another"))
    assert refused.value.slug == elsewhere.value.slug == "idempotency-conflict"


async def test_a_caller_that_stops_waiting_does_not_stop_the_run(tmp_path):
    agent = ScriptedAgent("agent", [0.1, "done"])
    async with make_conductor(tmp_path, agent) as conductor:
        waiting = asyncio.create_task(conductor.invoke(say("hi", idempotency_key="k")))
        await until(lambda: agent.calls)
        waiting.cancel()
        run = await conductor.invoke(say("hi", idempotency_key="k"))
    assert (run.envelope.payload["message_text"], len(agent.calls)) == ("done", 1)


def gated(name, **options):
    """An agent that answers when its `gate` is set."""
    gate = asyncio.Event()

    async def answer(call):
        await gate.wait()
        return "done"

    agent = ScriptedAgent(name, answer, **options)
    agent.gate = gate
    return agent


async def slug_of(call):
    with suppress(asyncio.CancelledError):
        try:
            return (await call).state
        except Refused as refused:
            return refused.slug


async def test_a_hung_agent_fills_only_its_own_slots_and_queue(tmp_path):
    hung, well = gated("hung", max_concurrency=2), ScriptedAgent("well", "fine")
    async with make_conductor(tmp_path, hung, well, max_queue=3, max_concurrency=3) as conductor:
        calls = [asyncio.create_task(slug_of(conductor.invoke(say("", "hung")))) for _ in range(8)]
        await until(lambda: sum(call.done() for call in calls) == 3 and len(hung.calls) == 2)
        assert (await conductor.invoke(say("", "well"))).state == "completed"
        assert len(hung.calls) == 2
        hung.gate.set()
        assert sorted(await asyncio.gather(*calls)) == ["completed"] * 5 + ["overloaded"] * 3


async def test_a_principal_and_the_wait_in_the_queue_are_bounded(tmp_path):
    agent = gated("agent")
    limits = {"max_per_principal": 1, "max_concurrency": 1, "queue_timeout_s": 0.05}
    async with make_conductor(tmp_path, agent, **limits) as conductor:
        first = asyncio.create_task(conductor.invoke(say("")))
        await until(lambda: agent.calls)
        assert await slug_of(conductor.invoke(say(""))) == "too-many-requests"
        assert await slug_of(conductor.invoke(say(""), OTHER)) == "overloaded"
        agent.gate.set()
        await first
        assert await slug_of(conductor.invoke(say(""), OTHER)) == "completed"


async def test_closing_drains_runs_and_records_those_that_outlast_the_grace(tmp_path):
    quick, hung = gated("quick"), gated("hung")
    conductor = make_conductor(tmp_path, quick, hung)
    calls = [asyncio.create_task(conductor.invoke(say("", name))) for name in ("quick", "hung")]
    await until(lambda: quick.calls and hung.calls)
    closing = asyncio.create_task(conductor.close(grace_s=1))
    quick.gate.set()
    await closing
    drained, interrupted = await asyncio.gather(*calls)
    assert (drained.state, interrupted.envelope.problem.slug) == ("completed", "run-interrupted")
    assert hung.cancelled == ["hung-1"]
    assert await slug_of(conductor.invoke(say("", "quick"))) == "overloaded"
