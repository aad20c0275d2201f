"""The tools of MCP servers, each as an agent whose one answer is the tool's result.

The SDK takes most of a second to import, so `upstream.mcp` is loaded when a server is first used.
"""

import asyncio
import contextvars
import importlib
import math
import time
from collections.abc import AsyncGenerator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from dd_harness.base.jobs import Flight
from dd_harness.domain.answer import Output
from dd_harness.domain.card import Card
from dd_harness.domain.events import AgentFailed, Call, Event, Result, Status
from dd_harness.upstream.tools_file import ServerEntry, load_servers
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

if TYPE_CHECKING:
    from dd_harness.upstream.mcp import Connection

RESTART_PAUSE_S = 1.0
"""A command that failed is not started again for every call."""


class ToolServers:
    def __init__(self, entries: Iterable[ServerEntry] = ()) -> None:
        self._servers = {entry.name: _Server(entry) for entry in entries}
        self.names = tuple(self._servers)
        self.any_external = any(s.entry.boundary == "external" for s in self._servers.values())

    @classmethod
    def load(cls, path: Path) -> "ToolServers":
        return cls(load_servers(path))

    async def definitions(self, server: str) -> dict[str, Json]:
        """A server's tools, by their own names. Raises `AgentFailed`."""
        if server not in self._servers:
            raise AgentFailed("agent-unavailable", f"no tool server is named {server[:64]!r}")
        cards = await self._servers[server].cards()
        return {name: card.document["tool"] for name, card in cards.items()}

    def agent(self, name: str) -> "Tool | None":
        """For `server.tool`, whether or not that server has such a tool."""
        server, _, tool = name.partition(".")
        return Tool(self._servers[server], tool) if tool and server in self._servers else None

    def describe(self) -> Json:
        return {
            name: server.entry.model_dump(mode="json", exclude_defaults=True)
            for name, server in self._servers.items()
        }

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers.values()))


class _Server:
    """Keeps one connection and the tools that it listed, and replaces both when they fail."""

    def __init__(self, entry: ServerEntry) -> None:
        self.entry = entry
        self.connection: Connection | None = None
        self._cards: dict[str, Card] = {}
        self._due = -math.inf
        self._refreshing = Flight(self._refresh)
        self._open: dict[asyncio.Task[None], Connection] = {}
        """With those that are retired, and still end their calls or their programs."""
        self._refusal: tuple[float, AgentFailed] | None = None
        """Until when no connection is tried, and why."""

    async def cards(self) -> dict[str, Card]:
        if time.monotonic() >= self._due or not self.connection or self.connection.in_doubt:
            await self._refreshing.result()
        return self._cards

    def expire(self) -> None:
        self._due = -math.inf

    async def close(self) -> None:
        self._refusal = math.inf, AgentFailed("agent-unavailable", "the tool server is closed")
        self._refreshing.cancel()
        for connection in self._open.values():
            connection.retire(at_once=True)
        if self._open:
            await asyncio.wait(list(self._open))

    async def _refresh(self) -> None:
        if self._refusal and time.monotonic() < self._refusal[0]:
            raise self._refusal[1].with_traceback(None)
        self.expire()  # so that whoever asks meanwhile waits too
        if self.connection:
            try:
                return self._keep(await self.connection.tools())
            except AgentFailed as failed:
                if failed.failure.slug == "agent-timeout" and self.connection.awaited:
                    # It does one thing at a time, and must not be stopped halfway.
                    self.connection.in_doubt = False
                    return self._keep([card.document["tool"] for card in self._cards.values()])
                self.connection.retire()
                self.connection = None
        module = await asyncio.to_thread(importlib.import_module, "dd_harness.upstream.mcp")
        connection: Connection = module.Connection(self.entry)
        holding = asyncio.create_task(connection.hold(), context=contextvars.Context())
        self._open[holding] = connection
        holding.add_done_callback(self._open.pop)
        try:
            self._keep(await connection.tools())
            self.connection = connection
        except AgentFailed as failed:
            if self.entry.command:
                self._refusal = time.monotonic() + RESTART_PAUSE_S, failed
            raise
        finally:
            if self.connection is not connection:
                connection.retire()

    def _keep(self, tools: list[Json]) -> None:
        self._cards = {
            tool["name"]: Card.of(
                {
                    "name": f"{self.entry.name}.{tool['name']}",
                    "version": content_hash(tool),
                    "tool": tool,
                }
            )
            for tool in tools
        }
        self._due = time.monotonic() + self.entry.refresh_s


class Tool:
    """It makes a call only under the definition that `card` last gave, which is on record."""

    def __init__(self, server: _Server, tool: str) -> None:
        self.name = f"{server.entry.name}.{tool}"
        self.options = server.entry.options
        self._server = server
        self._tool = tool
        self._version: str | None = None

    async def card(self) -> Card:
        card = await self._card()
        self._version = card.version
        return card

    async def fresh_card(self) -> Card:
        self._server.expire()
        return await self.card()

    async def call(self, call: Call) -> AsyncGenerator[Event, None]:
        if self._version not in (None, (await self._card()).version):
            detail = "the tool's definition changed after the call was checked, so it was not made"
            raise AgentFailed("agent-unavailable", detail)
        connection = self._server.connection
        if connection is None or call.stopped.done():
            raise AgentFailed("agent-unavailable", "the tool server was not ready in time")
        result = await connection.call(self._tool, call)
        state = "failed" if result.get("isError") else "completed"
        yield Result(Status(state), (artifact_of(result),))

    async def cancel(self, task_id: str) -> None:
        """A tool call has no task. Closing `call` cancels it."""

    async def close(self) -> None:
        """The connection is its server's."""

    async def _card(self) -> Card:
        if card := (await self._server.cards()).get(self._tool):
            return card
        detail = f"the server {self._server.entry.name!r} has no tool {self._tool[:128]!r}"
        raise AgentFailed("agent-unavailable", detail)


# A result as A2A parts. What a part has no field for is kept in its metadata, under `mcp`.

_STRUCTURED = {"type": "structuredContent"}
_IN_PARTS = ("content", "structuredContent", "isError")


def artifact_of(result: Json) -> Json:
    parts = [_part(block) for block in result["content"]]
    if "structuredContent" in result:
        parts.append({"data": result["structuredContent"], "metadata": {"mcp": {**_STRUCTURED}}})
    rest = {key: value for key, value in result.items() if key not in _IN_PARTS}
    return {"artifactId": "result", "parts": parts} | ({"metadata": {"mcp": rest}} if rest else {})


def result_of(output: Output) -> Json:
    """The `CallToolResult` that an output holds, with whatever the privacy gate made of it."""
    result: Json = {}
    for artifact in output.artifacts:
        result |= artifact.get("metadata", {}).get("mcp", {})
    result |= {"content": [], "isError": output.state != "completed"}
    for part in output.parts:
        rest = part.get("metadata", {}).get("mcp", {})
        if rest == _STRUCTURED and "data" in part:
            result["structuredContent"] = part["data"]
        else:
            result["content"].append(_block(part, rest))
    return result


def _part(block: Json) -> Json:
    rest = dict(block)
    match block["type"]:
        case "text":
            part = {"text": rest.pop("text")}
        case "image" | "audio":
            part = {"raw": rest.pop("data"), "mediaType": rest.pop("mimeType")}
        case "resource":
            inner = rest["resource"] = dict(block["resource"])
            part = {"text": inner.pop("text")} if "text" in inner else {"raw": inner.pop("blob")}
            if "mimeType" in inner:
                part["mediaType"] = inner.pop("mimeType")
        case _:
            return {"data": block}
    return part if rest == {"type": "text"} else {**part, "metadata": {"mcp": rest}}


def _block(part: Json, rest: Json) -> Json:
    typed = {"mimeType": part["mediaType"]} if "mediaType" in part else {}
    if "data" in part:
        return dict(part["data"])
    if rest.get("type") == "resource":
        held = {"text": part["text"]} if "text" in part else {"blob": part["raw"]}
        return {**rest, "resource": rest["resource"] | typed | held}
    if "raw" in part:
        return {**rest, **typed, "data": part["raw"]}
    return {**rest, "type": "text", "text": part["text"]}
