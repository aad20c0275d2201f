"""A plain agent built from the stock A2A SDK, and the SDK's client in each dialect."""

import asyncio
import ssl
import uuid
from contextlib import asynccontextmanager, contextmanager

import httpx
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.helpers.proto_helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Part, SendMessageRequest
from a2a.utils.errors import ContentTypeNotSupportedError
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.applications import Starlette
from starlette.routing import Mount

from support.doubles import serving

DIALECTS = [("JSONRPC", "1.0"), ("HTTP+JSON", "1.0"), ("JSONRPC", "0.3"), ("HTTP+JSON", "0.3")]
_TLS = ssl.create_default_context()  # slow to make, so made once


class SdkAgent(AgentExecutor):
    """Does what a message's first text part says, and otherwise echoes its parts in an artifact.

    - `say`: a bare message.  `ask`: input-required.  `fail`: a failed task.
    - `refuse`: the typed error -32005.
    - `chunks`: the artifact "one ", "two" in two chunks.
    - `wait NAME`: works, sends "one ", and sends "two" once NAME is in `released`.

    `received` keeps each message with its HTTP headers, and `cancelled` its own task ids.
    `card` and `extended` are fields of the card and of an extended card, as JSON or a function of
    the agent's URL.
    """

    def __init__(self, dialects=DIALECTS[:1], *, mount="", card=None, extended=None):
        self.dialects, self.mount, self.card, self.extended = dialects, mount, card, extended
        self.received, self.cancelled, self.released = [], [], set()
        self.url = None

    @contextmanager
    def serving(self, port=0):
        with serving(self.app, port):
            yield self

    def app(self, origin):
        self.url = origin + self.mount
        card = self._card(self.card)
        extended = self._card(self.card, self.extended) if self.extended else None
        handler = DefaultRequestHandler(
            self, InMemoryTaskStore(), card, extended_agent_card=extended
        )
        legacy = any(version == "0.3" for _, version in self.dialects)
        routes = [
            *create_agent_card_routes(card),
            *create_jsonrpc_routes(handler, "/jsonrpc", enable_v0_3_compat=legacy),
            Mount("/httpjson", routes=create_rest_routes(handler, enable_v0_3_compat=legacy)),
        ]
        return Starlette(routes=[Mount(self.mount, routes=routes)] if self.mount else routes)

    def _card(self, *changes):
        card = {
            "name": "Stock agent",
            "description": "Echoes what it is sent.",
            "version": "2.1.0",
            "supportedInterfaces": [
                {
                    "url": f"{self.url}/{binding.lower().replace('+', '')}",
                    "protocolBinding": binding,
                    "protocolVersion": version,
                }
                for binding, version in self.dialects
            ],
            "capabilities": {"streaming": True, "extendedAgentCard": bool(self.extended)},
            "defaultInputModes": ["text/plain"],
            "defaultOutputModes": ["text/plain"],
            "skills": [{"id": "echo", "name": "Echo", "description": "Echoes.", "tags": ["test"]}],
        }
        for change in changes:
            card |= change(self.url) if callable(change) else change or {}
        return ParseDict(card, AgentCard())

    async def execute(self, context, event_queue):
        headers = context.call_context.state.get("headers", {})
        self.received.append((MessageToDict(context.message), headers))
        order, _, name = context.message.parts[0].text.partition(" ")
        if order == "refuse":
            raise ContentTypeNotSupportedError("not that type")
        if order == "say":
            await event_queue.enqueue_event(new_text_message("said"))
            return
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        if order == "ask":
            await task.requires_input(task.new_agent_message([Part(text="which one?")]))
            return
        if order == "fail":
            await task.failed(task.new_agent_message([Part(text="it broke")]))
            return
        if order in ("chunks", "wait"):
            await task.add_artifact([Part(text="one ")], "answer")
            while order == "wait" and name not in self.released:
                await asyncio.sleep(0.01)
            await task.add_artifact([Part(text="two")], "answer", append=True, last_chunk=True)
        else:
            await task.add_artifact(list(context.message.parts), "answer", name="echo")
        await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def sdk_client(url, dialect=DIALECTS[0], *, streaming=False, headers=None):
    """The SDK's client for the agent at `url`, held to one of the interfaces on its card."""
    async with httpx.AsyncClient(headers=headers, timeout=60, verify=_TLS) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        (chosen,) = [
            offered
            for offered in card.supported_interfaces
            if (offered.protocol_binding, offered.protocol_version) == dialect
        ]
        del card.supported_interfaces[:]
        card.supported_interfaces.append(chosen)
        config = ClientConfig(
            streaming=streaming, httpx_client=http, supported_protocol_bindings=[dialect[0]]
        )
        yield ClientFactory(config).create(card)


def message(*parts, **fields):
    """A caller's message in A2A 1.0 JSON. A string is a text part."""
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts, **fields}


async def send(client, *parts, configuration=None, **fields):
    """Send a message with the SDK's client; every event that comes back, as JSON."""
    params = {"message": message(*parts, **fields), "configuration": configuration or {}}
    request = ParseDict(params, SendMessageRequest())
    return [MessageToDict(event) async for event in client.send_message(request)]
