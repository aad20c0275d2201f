"""The servers that speed.py compares: `python peers.py ROLE PORT [UPSTREAM]`, all on loopback."""

import asyncio
import contextlib
import sys
from pathlib import Path

import aiohttp
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from dd_sdk import content_hash

SPDX = Path(__file__).parents[1] / "data" / "spdx.jsonl"
KINDS = ("contract", "plain", "slow")


def card(name, url):
    spec = {
        "grounding_mode": "retrieval",
        "action_class": "advise",
        "accepts": {"Question": {"type": "object", "properties": {"text": {"type": "string"}}}},
        "emits": {"Advice": {"type": "object", "properties": {"advice": {"type": "string"}}}},
    }
    extensions = [{"uri": "urn:dd-harness:agent-spec:1", "params": spec}] * (name == "contract")
    interface = {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return {
        **{"name": name, "description": name, "version": "1.0.0"},
        **{"supportedInterfaces": [interface], "capabilities": {"extensions": extensions}},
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


def agent(url, _):
    """Costs as little as an agent can, so that what is measured is what stands in front of it."""

    def routes(kind):
        task = {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_COMPLETED"}}
        result = orjson.Fragment(orjson.dumps({"task": {**task, "artifacts": [answer(kind)]}}))

        async def rpc(request):
            call = orjson.loads(await request.body())
            if kind == "slow":
                await asyncio.sleep(2)
            return json({"jsonrpc": "2.0", "id": call["id"], "result": result})

        async def describe(request):
            return json(card(kind, f"{url}/{kind}/a2a"))

        yield Route(f"/{kind}/a2a", rpc, methods=["POST"])
        yield Route(f"/{kind}/.well-known/agent-card.json", describe)

    return Starlette(routes=[route for kind in KINDS for route in routes(kind)])


def bare(_, upstream):
    """The floor: bytes in, bytes out."""

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            yield {"session": session}

    async def forward(request):
        url, body = upstream + request.url.path, await request.body()
        async with request.state.session.post(url, data=body) as reply:
            return Response(await reply.read(), media_type="application/json")

    return Starlette(routes=[Route("/{kind}/a2a", forward, methods=["POST"])], lifespan=lifespan)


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
            config = ClientConfig(streaming=False, httpx_client=httpx.AsyncClient(timeout=60))
            theirs = parse_agent_card(card(kind, f"{upstream}/{kind}/a2a"))
            self.client = ClientFactory(config).create(theirs)

        async def execute(self, context, queue):
            async for event in self.client.send_message(
                SendMessageRequest(message=context.message)
            ):
                event.task.id, event.task.context_id = context.task_id, context.context_id
                await queue.enqueue_event(event.task)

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
    make = {"agent": agent, "bare": bare, "stock": stock}[role]
    app = make(f"http://127.0.0.1:{port}", upstream[0] if upstream else None)
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error", backlog=4096)
