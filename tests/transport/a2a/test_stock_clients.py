"""What stock clients send is taken as an agent would take it."""

import json
import socket
from http.client import HTTPResponse

import httpx
import pytest
from support.parts import make_conductor
from support.sdk_agent import message

from dd_harness.domain.principal import Asserted
from dd_harness.server import build_app
from dd_harness.settings import Settings
from dd_harness.testing import TEST_PRINCIPAL, ScriptedAgent
from dd_harness.transport.http import Site
from dd_sdk.client import AsyncClient


@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_that_offers_http_2_keeps_its_body_and_its_connection(caller, world, chunked):
    headers = caller.headers | {"Host": "localhost", "Content-Type": "application/json"}
    headers |= {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEA"}
    with socket.create_connection(("127.0.0.1", httpx.URL(world.harness.url).port), 30) as peer:
        for text in ("short", "long " * 50_000):
            body = json.dumps({"message": message(text)})
            framing = "Transfer-Encoding: chunked" if chunked else f"Content-Length: {len(body)}"
            body = f"{len(body):x}\r\n{body}\r\n0\r\n\r\n" if chunked else body
            lines = ["POST /agents/sdk0/a2a/message:send HTTP/1.1", framing]
            lines += [f"{name}: {value}" for name, value in headers.items()]
            peer.sendall("\r\n".join([*lines, "", body]).encode())
            reply = HTTPResponse(peer)
            reply.begin()
            assert json.load(reply)["task"]["artifacts"][0]["parts"] == [{"text": text}]


def test_errors_have_the_statuses_of_a2a_1_0_1(caller):
    ended = caller.request("POST", f"/tasks/{caller.task('hello')['id']}:cancel")
    assert (ended.status_code, ended.json()["error"]["status"]) == (400, "FAILED_PRECONDITION")
    refused = caller.request("POST", "/message:send", json={"message": message("refuse")})
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, 400)


async def test_a_contract_agent_with_one_text_field_takes_plain_text(tmp_path):
    schema = {"properties": {"text": {"type": "string"}}, "required": ["schema_class", "text"]}
    abstains = {"result": {"outcome": {"status": "abstained"}}, "spans": []}
    agent = ScriptedAgent("a", abstains, grounding_mode="retrieval", accepts={"Question": schema})
    async with make_conductor(tmp_path, agent) as conductor:
        url = "http://gw.example"
        site = Site(conductor.parts, Asserted(TEST_PRINCIPAL), url, Settings())
        transport = httpx.ASGITransport(build_app(site))
        async with httpx.AsyncClient(transport=transport) as client:
            await client.post(f"{url}/agents/a/a2a/message:send", json={"message": message("one")})
        async with AsyncClient(url, transport=transport) as sdk:
            assert (await sdk.call("a", "two")).outcome.status == "abstained"
    given = [call.message["parts"][0]["data"]["input"] for call in agent.calls]
    assert given == [{"schema_class": "Question", "text": text} for text in ("one", "two")]


def test_a_repeated_message_s_push_config_is_kept(caller, world):
    first = caller.task("ask", messageId="again")
    push = {"taskPushNotificationConfig": {"url": f"{world.webhook.url}/again"}}
    assert caller.task("ask", messageId="again", configuration=push)["id"] == first["id"]
    listed = caller.rpc("ListTaskPushNotificationConfigs", {"taskId": first["id"]})["result"]
    assert [config["url"] for config in listed["configs"]] == [f"{world.webhook.url}/again"]
