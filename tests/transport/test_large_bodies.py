"""Large bodies wait for room on every route, never for their own parent's, and arrive whole."""

import asyncio
import gc
from collections import Counter
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import orjson
import pytest
from mcp import types
from mcp.server.mcpserver import MCPServer
from pydantic import Field
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from support import wire_agent
from support.doubles import serving
from support.parts import build_conductor
from support.processes import Deployment

from dd_harness import Settings
from dd_harness.base.room import MAX_PAGE_BYTES, SMALL_BYTES, Share, Unsent
from dd_harness.server import build_app
from dd_harness.testing import TEST_PRINCIPAL
from dd_harness.transport import http
from dd_harness.transport.identity import Asserted
from dd_harness.upstream.packing import Parcels

LARGE = "x" * (SMALL_BYTES + 1000)
ROWS = [{"id": n, "é": [n / 8, None, 2**53 - 1, '"\\']} for n in range(10_000)]
TABLES = {"rows": ROWS, "within": {"by_id": {str(row["id"]): row for row in ROWS[:200]}, "n": 1}}
BLOCKS = [
    {"type": "text", "text": '"é\\' * 50_000, "annotations": {"audience": ["user"]}},
    {"type": "image", "data": "aGk+" * 50_000, "mimeType": "image/png"},
    {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "word " * 2000}},
    {"type": "text", "text": "short"},
]
MIRRORED = {"x-mcp-header": "Query"}
WORDY = [f"wordy_{n}" for n in range(5)]
HEADERS = {"A2A-Version": "1.0", "Accept": "application/json, text/event-stream"}


def library(wordy=False, **how):
    server = MCPServer("library", log_level="CRITICAL")

    @server.tool()
    def echo(given: dict) -> types.CallToolResult:
        return types.CallToolResult(content=[], structured_content=given)

    @server.tool()
    def blocks() -> types.CallToolResult:
        return types.CallToolResult.model_validate({"content": BLOCKS})

    @server.tool()
    def lengths(query: Annotated[str, Field(json_schema_extra=MIRRORED)], body: str) -> str:
        return f"{len(query)} {len(body)}"

    for name in WORDY if wordy else ():
        server.add_tool(blocks, name, description=LARGE)
    return server.streamable_http_app(**how)


async def embeddings(request):
    return JSONResponse({"model": "m", "data": [{"embedding": LARGE}]})


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def sending(text):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]}
    return rpc("SendMessage", message=message)


def echoing(given):
    return rpc("tools/call", name="echo", arguments={"given": given})


@asynccontextmanager
async def during_a_large_run(folder, **how):
    """Its request and the beginning of its reply each fill their room."""
    go_on = []

    async def held():
        while not go_on:
            await asyncio.sleep(0.01)

    steps = wire_agent.task(None, "WORKING"), wire_agent.chunk(LARGE), held
    model = Starlette(routes=[Route("/embeddings", embeddings, methods=["POST"])])
    with (
        wire_agent.WireAgent().serving() as agent,
        serving(lambda _: library(**how)) as tools,
        serving(lambda _: model) as models,
    ):
        agent.replies = [wire_agent.stream(*steps, wire_agent.status("COMPLETED"))]
        allowed = {f"library.{name}": "read" for name in ("echo", "blocks", "lengths", *WORDY)}
        terms = {"action_class": "advise", "tools": allowed, "models": ["m"]}
        deployment = Deployment(
            folder,
            {"agent": {"url": agent.url, "grant": True}},
            profile={"agents": {"agent": terms}},
            tools="tools.yaml",
            models="models.yaml",
            max_bytes_in_flight=SMALL_BYTES,
        )
        deployment.write("tools.yaml", {"servers": [{"name": "library", "url": f"{tools}/mcp"}]})
        target = {"name": "m", "transport": "openai", "boundary": "local", "model": "m"}
        deployment.write("models.yaml", {"targets": [target | {"url": models}]})
        settings = Settings.from_env(config=deployment.config)
        async with build_conductor(settings) as conductor:
            site = http.Site(conductor.parts, Asserted(TEST_PRINCIPAL), "http://h", settings)
            transport = httpx.ASGITransport(build_app(site))
            async with httpx.AsyncClient(transport=transport, base_url=site.url) as client:
                client.headers.update(HEADERS)
                run = asyncio.create_task(client.post("/agents/agent/a2a", json=sending(LARGE)))
                async with asyncio.timeout(30):
                    while not agent.calls:
                        await asyncio.sleep(0.01)
                token = agent.calls[0].rpc["params"]["message"]["metadata"]["dd.grant_token"]
                client.headers["Authorization"] = f"Bearer {token}"
                try:
                    yield client
                finally:
                    go_on.append(True)
                assert "TASK_STATE_COMPLETED" in (await run).text


async def in_pieces(body):
    written = orjson.dumps(body)
    for at in range(0, len(written), 2**16):
        yield written[at : at + 2**16]


async def test_a_large_request_that_gets_no_room_is_refused_and_a_small_one_is_served(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(http, "ROOM_WAIT_S", 0.05)
    async with during_a_large_run(tmp_path) as client:
        typed = {"Content-Type": "application/json"}
        for path in ("/a2a", "/mcp"):
            body = rpc("tools/list", padding=LARGE)
            for content in (orjson.dumps(body), in_pieces(body)):
                reply = await client.post(path, content=content, headers=typed)
                assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
                assert "max_bytes_in_flight" in reply.text
        assert (await client.post("/mcp", json=rpc("tools/list"))).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/grant/mcp/library", echoing({"text": LARGE})),
        ("/grant/v1/embeddings", {"model": "m", "input": LARGE}),
    ],
    ids=["tool", "model"],
)
async def test_an_agent_s_large_calls_wait_for_each_other_and_not_for_its_run(
    tmp_path, monkeypatch, path, body
):
    monkeypatch.setattr(http, "ROOM_WAIT_S", 0.05)
    taken, take = Counter(), Share.take

    async def counted(share, size, of="bytes"):
        taken[share] += size if of == "bytes" else 0
        await take(share, size, of)

    monkeypatch.setattr(Share, "take", counted)
    async with during_a_large_run(tmp_path) as client, asyncio.timeout(60):
        begun, go_on = asyncio.Event(), asyncio.Event()
        written = orjson.dumps(body)

        async def slowly():
            begun.set()
            await go_on.wait()
            yield written

        headers = {"Content-Type": "application/json", "Content-Length": str(len(written))}
        first = asyncio.create_task(client.post(path, content=slowly(), headers=headers))
        await begun.wait()
        assert (await client.post(path, json=body)).status_code == 503
        go_on.set()
        assert LARGE in (await first).text
        assert LARGE in (await client.post(path, json=body)).text
    # The run's request and reply, two calls and their replies, and the call that was refused.
    assert sum(size > SMALL_BYTES for size in taken.values()) == 7


async def test_a_tool_s_table_keeps_room_for_its_values_until_the_agent_has_it(
    tmp_path, monkeypatch
):
    kept, keep = [], Unsent.keep

    def noted(unsent, share):
        kept.append(keep(unsent, share)._held.get("values", 0))
        return share

    async with during_a_large_run(tmp_path) as client:
        monkeypatch.setattr(Unsent, "keep", noted)
        await client.post("/grant/mcp/library", json=echoing({"cells": ["Leipzig"] * 105_000}))
        assert kept[-1] > 3 * SMALL_BYTES  # the tool's reply, as its run ends


@pytest.mark.parametrize("as_json", [False, True])
async def test_a_large_table_goes_to_a_tool_and_comes_back_as_it_was(tmp_path, as_json):
    async with during_a_large_run(tmp_path, json_response=as_json) as client:
        reply = await client.post("/grant/mcp/library", json=echoing(TABLES))
        assert reply.json()["result"]["structuredContent"] == TABLES
        assert int(reply.headers["Content-Length"]) == len(reply.content)
        call, _ = (await client.get("/runs")).json()["items"]
        run = (await client.get(f"/runs/{call['invocation_id']}")).json()
        assert run["request"]["input"] == {"given": TABLES}
        assert run["envelope"]["payload"]["parts"][0]["data"] == TABLES


@pytest.mark.parametrize("as_json", [False, True])
async def test_long_texts_and_files_come_from_a_tool_as_they_were(tmp_path, as_json):
    async with during_a_large_run(tmp_path, json_response=as_json) as client:
        reply = await client.post("/grant/mcp/library", json=rpc("tools/call", name="blocks"))
        assert reply.json()["result"]["content"] == BLOCKS
        assert int(reply.headers["Content-Length"]) == len(reply.content)
        assert not any(one for one in gc.get_objects() if type(one) is Parcels)


async def test_a_long_argument_of_a_large_call_is_mirrored_in_its_header_as_it_is(tmp_path):
    async with during_a_large_run(tmp_path) as client:
        call = rpc("tools/call", name="lengths", arguments={"query": "q" * 5000, "body": LARGE})
        (block,) = (await client.post("/grant/mcp/library", json=call)).json()["result"]["content"]
        assert block["text"] == f"5000 {len(LARGE)}"


async def test_a_list_of_large_tools_comes_in_pages_that_leave_none_out(tmp_path):
    async with during_a_large_run(tmp_path, wordy=True, json_response=True) as client:

        async def page(**params):
            reply = await client.post("/grant/mcp/library", json=rpc("tools/list", **params))
            assert len(reply.content) < MAX_PAGE_BYTES
            return reply.json()

        first = (await page())["result"]
        last = (await page(cursor=first["nextCursor"]))["result"]
        names = [tool["name"] for tool in first["tools"] + last["tools"]]
        assert names == ["echo", "blocks", "lengths", *WORDY] and "nextCursor" not in last
        assert (await page(cursor="gone"))["error"]["code"] == -32602
