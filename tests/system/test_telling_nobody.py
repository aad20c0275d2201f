"""What an agent, another caller or a reader of the ledger can learn about a caller."""

import json
from dataclasses import replace

from pydantic import BaseModel
from support import wire_agent
from support.accounts import account, ask, citing, say, the_input
from support.stewards import ADA, SAM, office
from support.wire_agent import governed
from support.workflows import flow, job, worker

import dd_sdk
from dd_harness import Request
from dd_harness.testing import ScriptedAgent, in_process

served, wire = wire_agent.served, wire_agent.wire

EMAIL = "ada@uni-x.org"
REDACTING = {"privacy": {"stored": "redact"}}


def ledger(runs):
    return "".join(file.read_text() for file in runs.glob("ledger/*/*.jsonl"))


async def test_an_id_that_the_agent_gave_to_one_caller_is_no_use_to_another(tmp_path, wire):
    wire.replies = [{"task": wire_agent.task()["task"] | {"contextId": "conv-1"}}]
    async with governed(tmp_path, wire.url) as harness:
        invoke = harness.conductor.invoke
        hers = await invoke(say("a secret", "wire"), ADA)
        await invoke(say("and then?", "wire", context_id=hers.context_id), ADA)
        for guess in ("conv-1", hers.context_id):
            await invoke(say("what did she say?", "wire", context_id=guess), SAM)
    first, second, *his = (c.rpc["params"]["message"].get("contextId") for c in wire.calls)
    assert second == "conv-1"
    assert not {first, second} & set(his)


class Question(BaseModel):
    text: str


async def test_an_agent_that_delegates_does_not_learn_who_asks(tmp_path):
    seen = []

    @dd_sdk.agent("lead", grounding_mode="delegation")
    async def lead(question: Question, run: dd_sdk.Run) -> dd_sdk.Grounded:
        child = await run.delegate("helper", {"schema_class": "Question", "text": "?"})
        seen.append(child.envelope.model_dump_json())
        return dd_sdk.Grounded(grounded_on=[run.cite_input(), child.reference])

    agents = in_process(lead, boundary="external", pseudonym=True), worker("helper")
    async with office(tmp_path, *agents, **REDACTING) as site:
        run = await site.call(ask("lead"), replace(ADA, name=EMAIL))
        child = await site.conductor.read(run.document["children"][0], SAM)
    assert ADA.id not in seen[0] and EMAIL not in seen[0]
    assert child.envelope.acting_for.principal_id == ADA.id
    cited = run.envelope.payload["grounded_on"][1]["content_hash"]
    assert cited == dd_sdk.content_hash(child.document)
    assert EMAIL not in ledger(tmp_path)


async def test_no_hash_in_the_ledger_confirms_a_guess_at_what_was_redacted(tmp_path):
    citer = ScriptedAgent("agent", lambda c: account([the_input(c)]), grounding_mode="input_only")
    step = {"id": "a", "agent": "agent", "input": {"text": "input.text"}}
    question = {"schema_class": "Question", "text": EMAIL}
    async with office(tmp_path, citer, flow(step), **REDACTING) as site:
        runs = [
            await site.call(Request("agent", question, "key")),
            await site.call(job(text=EMAIL)),
        ]
    assert [run.state for run in runs] == ["completed"] * 2
    for guess in (question, job(text=EMAIL).input):
        assert dd_sdk.content_hash(guess) not in ledger(tmp_path)
    assert json.dumps(EMAIL) not in ledger(tmp_path)


async def test_nor_does_the_hash_of_an_agent_s_own_record(tmp_path):
    record = {"id": "p1", "email": EMAIL}
    agent = ScriptedAgent("agent", citing(record), grounding_mode="retrieval")
    async with office(tmp_path, agent, **REDACTING) as site:
        assert (await site.call(ask())).envelope.problem.slug == "grounding-violation"
    assert dd_sdk.content_hash(record) not in ledger(tmp_path)
