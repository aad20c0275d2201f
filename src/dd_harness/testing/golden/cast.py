"""The agents of a scenario. Those that speak HTTP sit behind the real client."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx
import orjson

from dd_harness.agents.cards import Card
from dd_harness.agents.events import Agent, AgentFailed, Call, Result, Status
from dd_harness.agents.output import Output
from dd_harness.agents.registry import AgentEntry
from dd_harness.agents.remote import RemoteAgent
from dd_harness.case import Failure
from dd_harness.retry import retry_after
from dd_harness.testing.golden.scenario import THIS_RUN, Actor, HttpReply, Reply, rewritten
from dd_harness.testing.scripted import ScriptedAgent
from dd_sdk.documents import Json

_URL = "https://agent.invalid"


class Player:
    """Plays one agent's script, across restarts of the harness, and notes what it is sent."""

    def __init__(self, name: str, actor: Actor) -> None:
        self.name = name
        self.heard: list[str] = []
        self.calls = 0
        self.called = asyncio.Event()
        self._actor = actor
        self._not_before: float | None = None

    def agent(self) -> Agent:
        if self._actor.http:
            entry = AgentEntry(**self._actor.options | {"name": self.name, "url": _URL})
            return RemoteAgent(entry, httpx.MockTransport(self._serve))
        return _InProcess(self, self._actor)

    def _next(self, script: tuple[Any, ...]) -> Any:
        self.calls += 1
        self.called.set()
        return script[min(self.calls, len(script)) - 1]

    async def play(self, call: Call) -> Any:
        reply: Reply = self._next(self._actor.replies)
        self.heard.append("call")
        for snapshot_ref, source_id in reply.reads if call.grant else ():
            assert call.grant
            await call.grant.record(snapshot_ref, source_id)
        run = call.message.get("metadata", {}).get("dd.input_ref", "").removeprefix("input:")
        said = rewritten(reply.result or reply.output, lambda text: text.replace(THIS_RUN, run))
        if reply.hang:
            await asyncio.shield(call.stopped)
            return Status("working")
        if reply.fail:
            failure = Failure(**reply.fail)
            return AgentFailed(failure.slug, failure.detail, acted=failure.acted)
        if reply.ask is not None:
            question = {"messageId": f"question-{self.calls}", "role": "ROLE_AGENT"}
            return Status("input-required", question | {"parts": [{"text": reply.ask}]})
        if reply.output is not None:
            task = Output(**said)
            status = Status(task.state, task.message, task.metadata or None)
            return Result(status, tuple(task.artifacts), tuple(task.history), task.bare)
        return reply.say if said is None else said

    async def _serve(self, request: httpx.Request) -> httpx.Response:
        if request.method == "GET":
            return httpx.Response(200, json=self._actor.card or _streaming_card(self.name))
        asked, note = orjson.loads(request.content), ""
        if self._not_before is not None:
            in_time = time.monotonic() >= self._not_before
            note, self._not_before = f", {'after' if in_time else 'before'} Retry-After", None
        self.heard.append(asked["method"] + note)
        if not asked["method"].startswith("Send"):
            error = {"code": -32001, "message": "there is no such task"}
            return httpx.Response(200, json={"jsonrpc": "2.0", "id": asked["id"], "error": error})
        reply: HttpReply = self._next(self._actor.http)
        headers = httpx.Headers(reply.headers)
        if (wait_s := retry_after(headers)) is not None:
            self._not_before = time.monotonic() + wait_s
        if reply.status != 200:
            return httpx.Response(reply.status, headers=headers)
        headers["Content-Type"] = "text/event-stream"
        return httpx.Response(200, headers=headers, content=_stream(asked["id"], reply))


class _InProcess(ScriptedAgent):
    def __init__(self, player: Player, actor: Actor) -> None:
        super().__init__(player.name, player.play, **actor.options)
        self._player = player
        if actor.card:
            self._card = Card.of(actor.card)

    async def cancel(self, task_id: str) -> None:
        self._player.heard.append("cancel")


def _streaming_card(name: str) -> Json:
    interface = {"url": f"{_URL}/a2a", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    about = {"name": name, "description": "A scripted agent.", "version": "1.0.0"}
    return about | {"supportedInterfaces": [interface], "capabilities": {"streaming": True}}


async def _stream(request_id: object, reply: HttpReply) -> AsyncIterator[bytes]:
    def frame(result: Json) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(
            {"jsonrpc": "2.0", "id": request_id, "result": result}
        )

    task = {"taskId": "task", "contextId": "context"}
    working = {"state": "TASK_STATE_WORKING"}
    yield frame({"task": {"id": "task", "contextId": "context", "status": working}})
    for position, text in enumerate(reply.chunks):
        artifact = {"artifactId": "answer", "parts": [{"text": text * reply.repeat}]}
        yield frame({"artifactUpdate": task | {"artifact": artifact, "append": position > 0}})
    if reply.then == "break":
        raise httpx.ReadError("the connection was reset")
    yield frame({"statusUpdate": task | {"status": {"state": "TASK_STATE_COMPLETED"}}})
