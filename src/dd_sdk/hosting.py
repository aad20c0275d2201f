"""Serves a contract agent over A2A 1.0.

The harness is the task store, so an agent keeps a task only while it works on it.
"""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from dd_sdk.authoring import Agent
from dd_sdk.contract import RESULT_ARTIFACT
from dd_sdk.documents import DocumentError, Json, parse
from dd_sdk.grant import HttpGrant
from dd_sdk.run import Run

MAX_BODY_BYTES = 16 * 2**20

log = logging.getLogger("dd_sdk")


def serve(agent: Agent, *, host: str = "127.0.0.1", port: int = 8101) -> None:
    """Serve the agent until the process is stopped."""
    print(f"{agent.name} is serving on http://{host}:{port}", flush=True)
    uvicorn.run(asgi_app(agent), host=host, port=port, log_level="warning")


def asgi_app(agent: Agent) -> Starlette:
    """The agent as an ASGI application, to mount in a server of your own."""
    host = _Host(agent)
    card = Route("/.well-known/agent-card.json", host.card)
    return Starlette(
        routes=[card, Route("/a2a", host.rpc, methods=["POST"])], lifespan=host.lifespan
    )


class _Host:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._working: dict[str, tuple[Json, asyncio.Task[Json]]] = {}
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        yield
        if self._session:
            await self._session.close()

    def _run(self, invocation_id: str, metadata: Json) -> Run:
        if "dd.grant_url" not in metadata:
            return Run(invocation_id, metadata)
        if self._session is None or self._session.closed:
            pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
            self._session = aiohttp.ClientSession(connector=pool, timeout=aiohttp.ClientTimeout())
        grant = HttpGrant(self._session, metadata["dd.grant_url"], metadata["dd.grant_token"])
        return Run(invocation_id, metadata, grant)

    async def card(self, request: Request) -> Response:
        base = str(request.url.replace(query="")).removesuffix("/.well-known/agent-card.json")
        return JSONResponse(self._agent.card(f"{base}/a2a"))

    async def rpc(self, request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return _error(None, -32600, f"the body is over {MAX_BODY_BYTES} bytes", 413)
        try:
            call = parse(bytes(body))
            call_id, method, params = call.get("id"), call["method"], dict(call["params"])
        except DocumentError as error:
            return _error(None, -32700, str(error))
        except (AttributeError, KeyError, TypeError, ValueError):
            return _error(None, -32600, "send one JSON-RPC request, with method and params")
        if method in ("SendMessage", "SendStreamingMessage"):
            return await self._send(call_id, params, stream=method != "SendMessage")
        if method not in ("GetTask", "CancelTask"):
            return _error(call_id, -32601, "this agent has no such method")
        if str(params.get("id")) not in self._working:
            return _error(call_id, -32001, "no such task is under way")
        task, work = self._working[params["id"]]
        if method == "CancelTask":
            work.cancel()
            task = _in_state(task, "CANCELED")
        return _result(call_id, task)

    async def _send(self, call_id: object, params: Json, stream: bool) -> Response:
        try:
            message = params["message"]
            data = message["parts"][0]["data"]
            document, run = (
                data["input"],
                self._run(data["invocation_id"], message.get("metadata", {})),
            )
        except (LookupError, TypeError):
            return _error(call_id, -32602, "send one data part: {invocation_id, agent_id, input}")
        ids = {"id": str(uuid.uuid4()), "contextId": message.get("contextId") or str(uuid.uuid4())}
        task = _in_state(ids, "WORKING")
        work = asyncio.create_task(self._agent.respond(document, run))
        self._working[task["id"]] = task, work
        work.add_done_callback(lambda _: self._working.pop(task["id"]))
        if not stream:
            return _result(call_id, {"task": await _ended(task, work)})
        return StreamingResponse(_events(call_id, task, work), media_type="text/event-stream")


async def _ended(task: Json, work: asyncio.Task[Json]) -> Json:
    await asyncio.wait([work])
    if work.cancelled():
        return _in_state(task, "CANCELED")
    if error := work.exception():
        log.error("the agent's function raised", exc_info=error)
        return _in_state(task, "FAILED")
    parts = [{"data": work.result()}]
    artifact = {"artifactId": RESULT_ARTIFACT, "name": RESULT_ARTIFACT, "parts": parts}
    return {**_in_state(task, "COMPLETED"), "artifacts": [artifact]}


async def _events(call_id: object, task: Json, work: asyncio.Task[Json]) -> AsyncIterator[bytes]:
    def frame(result: Json) -> bytes:
        return b"data: %b\n\n" % orjson.dumps({"jsonrpc": "2.0", "id": call_id, "result": result})

    yield frame({"task": task})
    ended = await _ended(task, work)
    ids = {"taskId": task["id"], "contextId": task["contextId"]}
    updates: list[Json] = [
        {"artifactUpdate": {**ids, "artifact": artifact, "lastChunk": True}}
        for artifact in ended.get("artifacts", ())
    ]
    updates.append({"statusUpdate": {**ids, "status": ended["status"]}})
    yield b"".join(map(frame, updates))


def _in_state(task: Json, state: str) -> Json:
    return {**task, "status": {"state": f"TASK_STATE_{state}"}}


def _result(call_id: object, result: Json) -> Response:
    return JSONResponse({"jsonrpc": "2.0", "id": call_id, "result": result})


def _error(call_id: object, code: int, message: str, status: int = 200) -> Response:
    error = {"code": code, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": call_id, "error": error}, status)
