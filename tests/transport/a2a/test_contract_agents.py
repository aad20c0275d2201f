"""A contract agent at its own door, and a harness that takes no more work."""

import httpx
import pytest
from support.parts import make_conductor
from support.sdk_agent import message

from dd_harness.domain.principal import Asserted
from dd_harness.server import build_app
from dd_harness.settings import Settings
from dd_harness.testing import TEST_PRINCIPAL, ScriptedAgent
from dd_harness.transport.http import Site
from dd_sdk.contract import AGENT_SPEC

QUESTION = {"schema_class": "Question", "text": "Which licence?"}
ABSTAINS = {"result": {"outcome": {"status": "abstained"}}, "spans": []}


@pytest.fixture
def agent():
    return ScriptedAgent("advisor", ABSTAINS, grounding_mode="retrieval")


@pytest.fixture
async def conductor(tmp_path, agent):
    async with make_conductor(tmp_path, agent) as made:
        yield made


@pytest.fixture
async def door(conductor):
    app = build_app(
        Site(conductor.parts, Asserted(TEST_PRINCIPAL), "http://gw.example", Settings())
    )
    transport, base = httpx.ASGITransport(app), "http://gw.example/agents/advisor"
    async with httpx.AsyncClient(transport=transport, base_url=base) as client:
        yield client


async def test_its_card_keeps_the_agent_spec(door, agent):
    card = (await door.get("/.well-known/agent-card.json")).json()
    spec = (await agent.card()).spec.params
    assert card["capabilities"]["extensions"] == [{"uri": AGENT_SPEC, "params": spec}]


@pytest.mark.parametrize("data", [QUESTION, {"agent_id": "advisor", "input": QUESTION}])
async def test_it_takes_its_document_bare_or_wrapped(door, agent, data):
    reply = await door.post("/a2a/message:send", json={"message": message({"data": data})})
    artifacts = {a["name"]: a["parts"][0]["data"] for a in reply.json()["task"]["artifacts"]}
    assert artifacts.keys() == {"envelope", "agent-result"}
    assert artifacts["agent-result"]["result"]["outcome"]["status"] == "abstained"
    assert agent.calls[0].message["parts"][0]["data"]["input"] == QUESTION


async def test_a_repeated_idempotency_key_calls_it_once(door, agent):
    async def ask(document):
        said = message({"data": document}, metadata={"dd.idempotency_key": "once"})
        return await door.post("/a2a/message:send", json={"message": said})

    first, again, other = await ask(QUESTION), await ask(QUESTION), await ask(QUESTION | {"a": 1})
    assert first.json() == again.json() and len(agent.calls) == 1
    assert other.status_code == 409
    assert other.json()["error"]["details"][0]["metadata"]["slug"] == "idempotency-conflict"


async def test_a_harness_that_is_stopping_answers_503_in_both_bindings(door, conductor):
    await conductor.parts.lifetime.drain(0)
    params = {"message": message({"data": QUESTION})}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": params}
    for path, body in (("/a2a", call), ("/a2a/message:send", params)):
        reply = await door.post(path, json=body)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
