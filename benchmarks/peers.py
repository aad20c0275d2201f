"""The benchmarks' servers: `python peers.py ROLE PORT [UPSTREAM]`, all on loopback."""

import asyncio
import contextlib
import itertools
import sys
import time
from pathlib import Path

import aiohttp
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from dd_sdk import content_hash

SPDX = Path(__file__).parents[1] / "data" / "spdx.jsonl"
KINDS = ("contract", "plain", "slow", "stream")
WORD = "Research"
"""Every answer of `services` has it."""
TOKEN_S = 0.01
"""Tokens come apart, as a model's do, so that they share no read or write."""


def card(name, url):
    spec = {
        "grounding_mode": "retrieval",
        "action_class": "advise",
        "accepts": {"Question": {"type": "object", "properties": {"text": {"type": "string"}}}},
        "emits": {"Advice": {"type": "object", "properties": {"advice": {"type": "string"}}}},
    }
    extensions = [{"uri": "urn:dd-harness:agent-spec:1", "params": spec}] * (name == "contract")
    interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    capabilities = {"extensions": extensions, "streaming": name == "stream"}
    return {
        **{"name": name, "description": name, "version": "1.0.0"},
        **{"supportedInterfaces": [interface], "capabilities": capabilities},
    }


def answer(kind):
    """A completed task of about 3 KB."""
    if kind != "contract":
        return {"artifactId": "a", "parts": [{"text": "A licence lets others reuse data. " * 85}]}
    records = [orjson.loads(line) for line in SPDX.read_bytes().splitlines()]
    cited = [r for r in records if r["id"] in ("MIT", "CC-BY-4.0", "Apache-2.0")]
    named = [{"source_id": r["id"], "content_hash": content_hash(r)} for r in cited]
    times = {"start": "2026-01-01T00:00:00Z", "end": "2026-01-01T00:00:01Z"}
    evidence = [
        {**n, "snapshot_ref": "spdx:3.29", "content": r} for n, r in zip(named, cited, strict=True)
    ]
    payload = {"schema_class": "Advice", "advice": "Any of these will do. " * 30}
    result = {"outcome": {"status": "succeeded"}, "payload": {**payload, "grounded_on": named}}
    spans = [{"name": "retrieval", **times, "attributes": n} for n in named]
    data = {"result": {**result, "evidence": evidence}, "spans": spans}
    return {"artifactId": "a", "name": "agent-result", "parts": [{"data": data}]}


async def chunks(call):
    """A task whose one artifact comes in as many chunks as the message says."""

    def event(**result):
        return b"data: %b\n\n" % orjson.dumps(
            {"jsonrpc": "2.0", "id": call["id"], "result": result}
        )

    ids, count = {"taskId": "t", "contextId": "c"}, call["params"]["message"]["parts"][0]["text"]
    yield event(task={"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_WORKING"}})
    for number in range(int(count)):
        artifact = {"artifactId": "a", "parts": [{"text": f"{WORD} "}]}
        yield event(artifactUpdate={**ids, "artifact": artifact, "append": number > 0})
        await asyncio.sleep(TOKEN_S)
    yield event(statusUpdate={**ids, "status": {"state": "TASK_STATE_COMPLETED"}})


def issuer(url, _):
    """The demo's OpenID provider, which also hands out a token at /signed-in."""
    from dd_harness.workbench.demo_issuer import DemoIssuer

    made = DemoIssuer(url)
    made.app.add_route("/signed-in", lambda _: Response(made.token_for("researcher")))
    return made.app


def agent(url, _):
    """Costs as little as an agent can, so that what is measured is what stands in front of it."""

    def routes(kind):
        task = {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_COMPLETED"}}
        result = orjson.Fragment(orjson.dumps({"task": {**task, "artifacts": [answer(kind)]}}))

        async def rpc(request):
            call = orjson.loads(await request.body())
            if kind == "stream":
                return StreamingResponse(chunks(call), media_type="text/event-stream")
            if kind == "slow":
                await asyncio.sleep(2)
            return json({"jsonrpc": "2.0", "id": call["id"], "result": result})

        async def describe(request):
            return json(card(kind, f"{url}/{kind}/a2a"))

        yield Route(f"/{kind}/a2a", rpc, methods=["POST"])
        yield Route(f"/{kind}/.well-known/agent-card.json", describe)

    return Starlette(routes=[route for kind in KINDS for route in routes(kind)])


@contextlib.asynccontextmanager
async def with_session(app):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield {"session": session}


def services(*_):
    """An MCP server and a model, both scripted, and as cheap as they can be."""
    schema = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    text = f"{WORD} data is kept for ten years. " * 28
    results = {
        "initialize": {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "library", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "search", "description": "Find", "inputSchema": schema}]},
        "tools/call": {"content": [{"type": "text", "text": text}], "isError": False},
    }
    usage = {"prompt_tokens": 400, "completion_tokens": 200, "total_tokens": 600}

    async def mcp(request):
        call = orjson.loads(await request.body())
        if "id" not in call:
            return Response(status_code=202)
        unknown = {"error": {"code": -32601, "message": "Method not found"}}
        said = {"result": results[call["method"]]} if call["method"] in results else unknown
        return json({"jsonrpc": "2.0", "id": call["id"], **said})

    def completion(kind, **choice):
        about = {"id": "c", "object": kind, "created": 1, "model": "m"}
        return about | {"choices": [{"index": 0, **choice}]}

    async def events(tokens):
        token = completion("chat.completion.chunk", delta={"content": f"{WORD} "})
        for _ in range(tokens):
            yield b"data: %b\n\n" % orjson.dumps(token)
            await asyncio.sleep(TOKEN_S)
        last = completion("chat.completion.chunk", delta={}, finish_reason="stop")
        yield b"data: %b\n\ndata: [DONE]\n\n" % orjson.dumps(last | {"usage": usage})

    async def chat(request):
        asked = orjson.loads(await request.body())
        if asked.get("stream"):
            return StreamingResponse(events(asked["max_tokens"]), media_type="text/event-stream")
        said = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return json(completion("chat.completion", **said) | {"usage": usage})

    paths = {"/mcp": mcp, "/v1/chat/completions": chat}
    return Starlette(routes=[Route(path, to, methods=["POST"]) for path, to in paths.items()])


def caller(url, _):
    """An agent that makes the requests that its message lists, and passes `tracestate` on."""
    numbers = itertools.count(10)

    async def timed(session, order, tracestate):
        headers = order["headers"] | {"tracestate": tracestate}
        began, body, waited = time.perf_counter(), b"", None
        sent = order["body"] | ({"id": next(numbers)} if "id" in order["body"] else {})
        async with session.post(order["url"], json=sent, headers=headers) as reply:
            async for piece in reply.content.iter_any():
                body += piece
                if waited is None and WORD.encode() in body:
                    waited = time.perf_counter() - began
        if waited is None or b'"error"' in body:
            raise RuntimeError(body[:600])
        return waited

    async def rpc(request):
        call = orjson.loads(await request.body())
        order = call["params"]["message"]["parts"][0]["data"]
        session, state = request.state.session, request.headers.get("tracestate", "")
        try:
            seconds = [await timed(session, one, state) for one in order["calls"] * order["times"]]
        except RuntimeError as error:
            result = {"error": {"code": -32603, "message": str(error)}}
        else:
            said = {"artifactId": "a", "parts": [{"text": order["says"]}]}
            task = {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_COMPLETED"}}
            task["artifacts"] = [said | {"metadata": {"seconds": seconds}}]
            result = {"result": {"task": task}}
        return json({"jsonrpc": "2.0", "id": call["id"], **result})

    async def describe(request):
        return json(card("caller", f"{url}/a2a"))

    routes = [Route("/a2a", rpc, methods=["POST"]), Route("/.well-known/agent-card.json", describe)]
    return Starlette(routes=routes, lifespan=with_session)


def bare(_, upstream):
    """The floor: bytes in, bytes out."""

    async def forward(request):
        url, body = upstream + request.url.path, await request.body()
        reply = await request.state.session.post(url, data=body)
        if reply.content_type == "text/event-stream":
            return StreamingResponse(reply.content.iter_any(), media_type=reply.content_type)
        return Response(await reply.read(), media_type="application/json")

    routes = [Route("/{path:path}", forward, methods=["POST"])]
    return Starlette(routes=routes, lifespan=with_session)


def stock(url, upstream):
    """An ungoverned forwarder, made of a2a-sdk's default handler and its client."""
    import httpx
    from a2a.client import ClientConfig, ClientFactory
    from a2a.client.card_resolver import parse_agent_card
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.routes import create_jsonrpc_routes
    from a2a.server.tasks import InMemoryTaskStore
    from a2a.types import SendMessageRequest

    class Forward(AgentExecutor):
        def __init__(self, kind):
            config = ClientConfig(httpx_client=httpx.AsyncClient(timeout=60))
            theirs = parse_agent_card(card(kind, f"{upstream}/{kind}/a2a"))
            self.client = ClientFactory(config).create(theirs)

        async def execute(self, context, queue):
            async for event in self.client.send_message(
                SendMessageRequest(message=context.message)
            ):
                said = getattr(event, event.WhichOneof("payload"))
                setattr(said, "id" if event.HasField("task") else "task_id", context.task_id)
                said.context_id = context.context_id
                await queue.enqueue_event(said)

        async def cancel(self, context, queue):
            raise NotImplementedError

    routes = []
    for kind in KINDS:
        own = parse_agent_card(card(kind, f"{url}/{kind}/a2a"))
        handler = DefaultRequestHandler(Forward(kind), InMemoryTaskStore(), own)
        routes += create_jsonrpc_routes(handler, f"/{kind}/a2a")
    return Starlette(routes=routes)


def json(value):
    return Response(orjson.dumps(value), media_type="application/json")


if __name__ == "__main__":
    role, port, *upstream = sys.argv[1:]
    make = {server.__name__: server for server in (agent, issuer, services, caller, bare, stock)}[
        role
    ]
    app = make(f"http://127.0.0.1:{port}", upstream[0] if upstream else None)
    patient = {"backlog": 4096, "timeout_keep_alive": 600}  # no call meets a closing connection
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error", **patient)
