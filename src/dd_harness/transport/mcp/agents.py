"""A caller's tools: each agent that the profile permits. A call is a run, as it is at `/a2a`."""

import asyncio
from base64 import b64encode
from contextlib import suppress
from urllib.parse import quote

import orjson
from starlette.requests import Request as HttpRequest

from dd_harness.base.errors import Refused
from dd_harness.base.room import aside
from dd_harness.domain.a2a import MAX_ID_LENGTH
from dd_harness.domain.answer import answer_text, bytes_of, this_turn
from dd_harness.domain.card import Card, Schemas
from dd_harness.domain.events import PAUSED, Agent, AgentFailed
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Request
from dd_harness.ledger.record import WAITING
from dd_harness.ledger.view import View
from dd_harness.transport import http
from dd_harness.transport.a2a.cards import presented
from dd_harness.transport.a2a.tasks import task_of
from dd_harness.transport.mcp.toolbox import json_result, text_block
from dd_sdk.documents import Json

CARD_PATIENCE_S = 5.0
"""How long the list of tools waits for an agent to describe itself."""

_MESSAGE = {
    "type": "object",
    "properties": {
        "message_text": {"type": "string", "description": "What to ask or tell the agent."},
        "task_id": {"type": "string", "description": "Only to answer a question that it asked."},
    },
    "required": ["message_text"],
}


class AgentTools:
    name = "dd-harness"

    def __init__(self, site: http.Site, caller: Principal, request: HttpRequest) -> None:
        self._site = site
        self._snapshot = site.harness.snapshot  # brought up to date when the caller was named
        self._caller = caller
        self._request = request
        self._headers = request.headers

    async def tools(self) -> list[Json]:
        """An agent that is down is left out, since only its card says what it takes."""
        found = await asyncio.gather(*map(self._tool, self._snapshot.permitted()))
        return [tool for tool in found if tool]

    async def call(self, tool: str, arguments: Json, meta: Json) -> Json:
        self._request.scope["dd.agent"] = tool
        try:
            return await self._call(tool, arguments, meta)
        except Refused as refused:
            raise self._site.counted(self._request, refused) from None

    async def _call(self, tool: str, arguments: Json, meta: Json) -> Json:
        agent = self._snapshot.agents.get(tool) if tool in self._snapshot.profile.agents else None
        card, document = await _card(agent) if agent else None, dict(arguments)
        named = {key: meta.get(f"dd.{key}") for key in ("idempotency_key", "context_id", "task_id")}
        if card is None or card.spec is None:
            named["task_id"] = document.pop("task_id", None) or named["task_id"]
            document = {"schema_class": "Message"} | document
        elif len(card.spec.accepts.declared) == 1:
            document = {"schema_class": next(iter(card.spec.accepts.declared))} | document
        traceparent = meta.get("traceparent", self._headers.get("traceparent"))
        for key, value in {**named, "traceparent": traceparent}.items():
            if not isinstance(value, str | None):
                raise Refused("invalid-params", f"{key} must be text")
            if key in named and len(value or "") > MAX_ID_LENGTH:
                detail = f"{key} is over the limit of {MAX_ID_LENGTH} characters"
                raise Refused("invalid-params", detail)
        request = Request(
            tool,
            document,
            named["idempotency_key"],
            named["context_id"],
            named["task_id"],
            project=meta.get("dd.project"),
            traceparent=traceparent,
            headers=self._headers,
            unsent=http.unsent(self._request),
        )
        conductor = self._site.harness.conductor
        run = await conductor.invoke(request, self._caller, snapshot=self._snapshot)
        return await aside(run.weight(), _result, run)

    async def _tool(self, agent: Agent) -> Json | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CARD_PATIENCE_S):
                if card := await _card(agent):
                    return self._definition(agent, card)
        return None

    def _definition(self, agent: Agent, card: Card) -> Json:
        base, address = f"{self._site.url}/agents/{agent.name}", getattr(agent.options, "url", "")
        shown = presented(agent.name, card.document, base, [address])
        said = [shown["description"], *(skill["description"] for skill in shown["skills"])]
        description = "\n".join(dict.fromkeys(filter(None, said))) or f"The agent {agent.name}."
        schema = _input_schema(card.spec.accepts) if card.spec else _MESSAGE
        about = {"title": shown["name"], "description": description}
        return {"name": agent.name, **about, "inputSchema": schema}


async def _card(agent: Agent) -> Card | None:
    with suppress(AgentFailed):
        return await agent.card()
    return None


def _input_schema(accepts: Schemas) -> Json:
    """MCP wants one schema of an object, and a contract has one for each `schema_class`."""
    schemas = {name: one if isinstance(one, dict) else {} for name, one in accepts.declared.items()}
    if len(schemas) == 1:
        return next(iter(schemas.values())) | {"type": "object"}
    # An `$id` keeps each one's `$ref`s within it.
    each = [
        {"$id": f"urn:dd:{quote(name)}", **one}
        | {"properties": one.get("properties", {}) | {"schema_class": {"const": name}}}
        for name, one in schemas.items()
    ]
    kinds = {"schema_class": {"type": "string", "enum": list(schemas)}}
    return {"type": "object", "properties": kinds, "required": ["schema_class"], "anyOf": each}


def _result(run: View) -> Json:
    """What the agent's own A2A endpoint would release of the run, as a `CallToolResult`."""
    task = task_of(run, direct=True)
    meta = {key: value for key, value in task["metadata"].items() if key.startswith("dd.")}
    meta |= {"dd.task_id": run.task_id, "dd.context_id": run.context_id}
    answered = run.state == "completed" or (run.state in PAUSED and run.output is not None)
    result: Json = {"content": [], "isError": not answered, "_meta": meta}
    if run.is_plain and run.output:
        output = this_turn(run.output, run.earlier.get("artifacts", ()))
        text = answer_text(output)
        result["content"] += [text_block(text)] if text else []
        others = (part for part in output.parts if "text" not in part)
        result["content"] += [_block(part, f"urn:dd:{run.id}:{n}") for n, part in enumerate(others)]
    elif run.document and not run.is_plain:
        result["structuredContent"] = run.document
        if run.document.get("payload"):
            answer = {key: run.document[key] for key in ("outcome", "payload")}
            result["content"] += json_result(answer)["content"]
    if run.state != "completed":
        said = [part.get("text") for part in task["status"].get("message", {}).get("parts", ())]
        blocks = (text_block(text) for text in said if text)
        result["content"] += [block for block in blocks if block not in result["content"]]
        result["content"].append(text_block(_next_step(run, meta)))
    return result


def _next_step(run: View, meta: Json) -> str:
    if run.state == WAITING:
        review = meta["dd.review"]["invocation_id"]
        return f"Run {run.id} waits for a steward, as review {review}. Do not ask again."
    if run.state in PAUSED and run.is_plain:
        return f"To answer, call this tool again with task_id {run.task_id}."
    return f"Run {run.id} ended as {run.state}."


def _block(part: Json, uri: str) -> Json:
    if "data" in part:
        return text_block(orjson.dumps(part["data"]).decode())
    kind = part.get("mediaType") or "application/octet-stream"
    if "url" in part:
        name = part.get("filename") or part["url"]
        return {"type": "resource_link", "uri": part["url"], "name": name, "mimeType": kind}
    data = b64encode(bytes_of(part)).decode()  # A2A allows an alphabet that MCP does not
    if (family := kind.partition("/")[0]) in ("image", "audio"):
        return {"type": family, "data": data, "mimeType": kind}
    return {"type": "resource", "resource": {"uri": uri, "mimeType": kind, "blob": data}}
