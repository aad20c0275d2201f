"""A `dd_sdk` agent in the harness's own process."""

import asyncio
import logging
from collections.abc import AsyncGenerator

import orjson

import dd_sdk
from dd_harness.base.clock import uuid7
from dd_harness.domain.card import Card
from dd_harness.domain.events import AgentFailed, Call, Event, Result, Status
from dd_harness.upstream.agents_file import AgentOptions
from dd_sdk.contract import RESULT_ARTIFACT

log = logging.getLogger(__name__)


class LocalAgent:
    """Input and result cross as JSON, so the agent shares no object with the record."""

    def __init__(self, agent: dd_sdk.Agent, options: AgentOptions | None = None) -> None:
        self.name = agent.name
        self.action_class = agent.action_class
        self.options = options or AgentOptions()
        self._agent = agent
        self._card = Card.of(agent.card(f"urn:dd-harness:in-process:{agent.name}"))
        self._working: dict[str, asyncio.Task[object]] = {}

    async def card(self) -> Card:
        return self._card

    async def call(self, call: Call) -> AsyncGenerator[Event, None]:
        data = orjson.loads(orjson.dumps(call.message["parts"][0]["data"]))
        run = dd_sdk.Run(data["invocation_id"], call.message["metadata"], call.grant)
        task_id = uuid7()
        work = self._working[task_id] = asyncio.create_task(self._agent.respond(data["input"], run))
        try:
            yield Status("working", task_id=task_id)
            await asyncio.wait([work])
        finally:
            self._working.pop(task_id).cancel()
        if work.cancelled():
            yield Status("canceled")
            return
        try:
            result = orjson.loads(orjson.dumps(work.result()))
        except Exception as error:
            log.error("the agent %r raised", self.name, exc_info=error)
            found = {"exception": ascii(error)[:500]}
            raise AgentFailed("agent-error", "the agent raised", acted=True, found=found) from None
        named = {"artifactId": RESULT_ARTIFACT, "name": RESULT_ARTIFACT}
        yield Result(Status("completed"), ({**named, "parts": [{"data": result}]},))

    async def cancel(self, task_id: str) -> None:
        if work := self._working.get(task_id):
            work.cancel()

    async def close(self) -> None:
        """Nothing is open."""
