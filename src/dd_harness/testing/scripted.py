"""An agent that says what a test tells it to, honest or not."""

import asyncio
import inspect
from collections.abc import AsyncGenerator
from typing import Any

import orjson

from dd_harness.agents.cards import Card
from dd_harness.agents.events import Call, Chunk, Event, Result, Status
from dd_harness.agents.registry import AgentOptions
from dd_sdk.contract import AGENT_SPEC, RESULT_ARTIFACT, GroundingMode
from dd_sdk.documents import Json


class ScriptedAgent:
    """Answers each call with the next of its replies, and with the last one from then on.

    A reply is one of:

    - a dict: the data of a contract agent's `agent-result`, sent as it is;
    - a string: a plain agent's answer;
    - a number: seconds to wait;
    - an event, or an exception to raise;
    - a list of those, played in order;
    - a function of the `Call`, async or not, that gives any of those.

    Without a `grounding_mode` it is a plain agent. `calls` and `cancelled` keep what it was sent.
    """

    def __init__(
        self,
        name: str,
        *replies: Any,
        grounding_mode: GroundingMode | None = None,
        action_class: str = "advise",
        accepts: Json | None = None,
        emits: Json | None = None,
        **options: Any,
    ) -> None:
        self.name = name
        self.action_class = action_class
        self.options = AgentOptions(**options)
        self.calls: list[Call] = []
        self.cancelled: list[str] = []
        self._replies = replies
        spec = {
            "grounding_mode": grounding_mode,
            "action_class": action_class,
            "accepts": accepts or {"Question": {"type": "object"}},
            "emits": emits or {"Answer": {"type": "object"}},
        }
        extensions = [{"uri": AGENT_SPEC, "params": spec}] if grounding_mode else []
        about = {"name": name, "description": "A scripted agent.", "version": "1.0.0"}
        self._card = Card.of({**about, "capabilities": {"extensions": extensions}})

    async def card(self) -> Card:
        return self._card

    async def call(self, call: Call) -> AsyncGenerator[Event, None]:
        reply = self._replies[min(len(self.calls), len(self._replies) - 1)]
        self.calls.append(call)
        yield Status(
            "working", task_id=call.message.get("taskId", f"{self.name}-{len(self.calls)}")
        )
        if callable(reply):
            reply = reply(call)
            reply = await reply if inspect.isawaitable(reply) else reply
        for step in reply if isinstance(reply, list) else [reply]:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, int | float):
                await asyncio.sleep(step)
            else:
                yield step if isinstance(step, Status | Chunk | Result) else _completed(step)

    async def cancel(self, task_id: str) -> None:
        self.cancelled.append(task_id)

    async def close(self) -> None:
        """Nothing is open."""


def _completed(answer: Json | str) -> Result:
    name = "answer" if isinstance(answer, str) else RESULT_ARTIFACT
    part = (
        {"text": answer}
        if isinstance(answer, str)
        else {"data": orjson.loads(orjson.dumps(answer))}
    )
    return Result(Status("completed"), ({"artifactId": name, "name": name, "parts": [part]},))
