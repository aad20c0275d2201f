"""A run that goes on later sends what was asked, and the ledger shows none of it."""

import json

import pytest
from support import wire_agent
from support.accounts import say
from support.stewards import ADA, APPROVAL, office
from support.workflows import flow, job, sent, worker

from dd_harness.ledger.verify import audit
from dd_harness.testing import ScriptedAgent
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.agents_file import AgentEntry

served, wire = wire_agent.served, wire_agent.wire

EMAIL = "ada@uni-x.org"
REDACTING = {"privacy": {"stored": "redact"}}


def stored(runs):
    return b"".join(file.read_bytes() for file in runs.rglob("*") if file.is_file())


def sealed(runs):
    """Whether each sealed entry still has its body."""
    lines = [
        json.loads(x) for f in runs.glob("ledger/*/*.jsonl") for x in f.read_bytes().splitlines()
    ]
    return ["body" in line for line in lines if line["header"]["kind"] == "sealed"]


@pytest.mark.parametrize("decision", ["approve", "reject"])
async def test_an_approved_request_is_sent_whole_after_a_restart(tmp_path, wire, decision):
    def remote():
        return RemoteAgent(AgentEntry(name="agent", url=wire.url, forward_headers=["X-Account"]))

    headers = {"X-Account": "account-77", "Cookie": "not-forwarded"}
    async with office(tmp_path, remote(), **APPROVAL, **REDACTING) as site:
        waiting = await site.call(say(f"Write to {EMAIL}", headers=headers))
    assert sealed(tmp_path) == [True]
    assert not any(text.encode() in stored(tmp_path) for text in (EMAIL, *headers.values()))
    async with office(tmp_path, remote(), **APPROVAL, **REDACTING) as site:
        await site.decide(waiting, decision)
    got = [(c.rpc["params"]["message"]["parts"], c.headers["x-account"]) for c in wire.calls]
    asked = [([{"text": f"Write to {EMAIL}"}], "account-77")]
    assert got == (asked if decision == "approve" else [])
    assert sealed(tmp_path) == [False]
    assert EMAIL.encode() not in stored(tmp_path)
    assert audit(tmp_path).findings == []


async def test_without_its_sealed_copy_a_run_fails_and_calls_nobody(tmp_path):
    agent = ScriptedAgent("agent", "done")
    async with office(tmp_path, agent, **APPROVAL, **REDACTING) as site:
        waiting = await site.call(say(EMAIL))
        await site.conductor.parts.store.erase([], ["sealed:"], {}, {})
        problem = (await site.decide(waiting)).document["problem"]
    assert (agent.calls, "effect" in problem) == ([], False)
    assert "was not sent" in problem["detail"]


async def test_a_workflow_s_later_steps_get_the_input_as_it_came(tmp_path):
    first, second = worker("first", action_class="deposit"), worker("second")
    steps = [
        {"id": "a", "agent": "first", "input": {"to": "input.to"}},
        {"id": "b", "agent": "second", "input": {"to": "input.to"}, "needs": ["a"]},
    ]
    rules = {"actions_requiring_approval": ["deposit"], **REDACTING}
    async with office(tmp_path, first, second, flow(*steps), **rules) as site:
        paused = await site.call(job(to=EMAIL), ADA)
        step = await site.conductor.read(paused.document["awaits"][0], ADA)
        await site.decide(step)
        await site.once(paused, lambda state: state == "completed")
    assert [sent(agent.calls[0])["to"] for agent in (first, second)] == [EMAIL] * 2
    assert sealed(tmp_path) == [False, False]
    assert EMAIL.encode() not in stored(tmp_path)
