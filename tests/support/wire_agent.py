"""An agent whose every HTTP reply a test chooses, and a conductor in front of it."""

import asyncio
import inspect
import json
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import pytest
from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse

from dd_harness.domain.failure import Failure
from dd_harness.domain.request import Request
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.agents_file import AgentEntry
from support.doubles import serving
from support.parts import make_conductor


@dataclass
class Seen:
    path: str
    headers: Headers
    body: bytes

    @property
    def rpc(self):
        return json.loads(self.body)


class WireAgent:
    """Answers each POST with the next of `replies`, and with the last from then on.

    A reply is a Starlette response, a status, a JSON-RPC result, or a function (async or not) of
    what was `Seen` that gives one. `card` is fields to change on the card, or a reply. `gate` may
    answer any request first. `calls` and `fetches` keep the POSTs and the GETs.
    """

    def __init__(self):
        self.url = None
        self.reset()

    def reset(self):
        self.replies, self.card, self.gate = [task()], {}, lambda seen: None
        self.calls, self.fetches = [], []
        return self

    @contextmanager
    def serving(self, port=0, **config):
        with serving(lambda url: self, port, lifespan="off", **config) as self.url:
            yield self

    @property
    def methods(self):
        return [seen.rpc["method"] for seen in self.calls]

    def published(self, **changes):
        card = {"name": "Wire", "version": "1", "capabilities": {"streaming": True}}
        return card | at(f"{self.url}/rpc") | changes

    async def __call__(self, scope, receive, send):
        request = HttpRequest(scope, receive)
        seen = Seen(request.url.path, request.headers, await request.body())
        (self.calls if request.method == "POST" else self.fetches).append(seen)
        if refusal := self.gate(seen):
            reply = refusal
        elif request.method == "POST":
            reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        elif isinstance(self.card, dict):
            reply = JSONResponse(self.published(**self.card))
        else:
            reply = self.card
        if inspect.isfunction(reply):
            reply = reply(seen)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, int):
            reply = Response(status_code=reply)
        elif isinstance(reply, dict):
            reply = JSONResponse(framed(reply))
        await reply(scope, receive, send)


def at(endpoint):
    offered = {"url": endpoint, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return {"supportedInterfaces": [offered]}


def framed(result):
    return {"jsonrpc": "2.0", "id": 1, "result": result}


def task(text="answer", state="COMPLETED"):
    artifacts = [{"artifactId": "a", "parts": [{"text": text}]}] if text else []
    status = {"state": f"TASK_STATE_{state}"}
    return {"task": {"id": "t", "contextId": "c", "status": status, "artifacts": artifacts}}


def status(state):
    return {"statusUpdate": {"taskId": "t", "status": {"state": f"TASK_STATE_{state}"}}}


def chunk(text):
    artifact = {"artifactId": "a", "parts": [{"text": text}]}
    return {"artifactUpdate": {"taskId": "t", "artifact": artifact, "append": True}}


def error(code, message="no", http=200):
    body = {"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}}
    return JSONResponse(body, http)


def stream(*steps, media_type="text/event-stream"):
    """A step is a result, bytes, an exception that breaks the connection, or an async function."""

    async def frames():
        for step in steps:
            if isinstance(step, Exception):
                raise step
            if callable(step):
                await step()
            else:
                yield step if isinstance(step, bytes) else f"data: {json.dumps(framed(step))}\n\n"

    return lambda seen: StreamingResponse(frames(), media_type=media_type)


async def never(*_):
    await asyncio.sleep(3600)


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.005)


class Governed:
    def __init__(self, conductor, agent, runs):
        self.conductor, self.agent, self._runs = conductor, agent, runs

    async def view(self, text="hello", principal=None, **fields):
        asked = {"schema_class": "Message", "message_text": text}
        return await self.conductor.invoke(Request("wire", asked, **fields), principal)

    async def problem(self, **fields):
        """The run's problem with its `slug`, or `None` for a success."""
        problem = (await self.view(**fields)).document.get("problem")
        return problem and {**problem, "slug": problem["type"].rpartition("/")[2]}

    def cancel(self):
        for run in self.conductor.parts.live.runs.values():
            run.stop(Failure("run-cancelled", "cancelled by the test"))

    @property
    def ledger(self):
        return "".join(file.read_text() for file in sorted(self._runs.rglob("*.jsonl")))


@asynccontextmanager
async def governed(runs, url, **keys):
    """A conductor in this process with one remote agent. `keys` are those of `agents.yaml`."""
    keys = {"name": "wire", "url": url, "retry": {"first_wait_s": 0.001}} | keys
    agent = RemoteAgent(AgentEntry.model_validate(keys))
    async with make_conductor(runs, agent) as conductor:
        yield Governed(conductor, agent, runs)


@pytest.fixture(scope="module")
def served():
    with WireAgent().serving() as agent:
        yield agent


@pytest.fixture
def wire(served):
    return served.reset()
