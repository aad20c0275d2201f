"""An agent's tools. Its key alone lists them, and a call is a use of one run's grant."""

from dataclasses import dataclass
from itertools import zip_longest

from starlette.requests import Request

from dd_harness.base import trace
from dd_harness.base.clock import stamp
from dd_harness.base.errors import Refused
from dd_harness.conductor.grants import MAX_HITS, MAX_QUERY_LENGTH, Grant
from dd_harness.conductor.harness import Harness
from dd_harness.domain.card import Schema
from dd_harness.domain.events import AgentFailed
from dd_harness.sources.table import Source
from dd_harness.transport import http
from dd_harness.transport.mcp.toolbox import error_result, json_result
from dd_harness.upstream.tools import result_of
from dd_sdk.documents import Json

DEFAULT_HITS = 5


def tracestates(request: Request, meta: Json) -> list[str]:
    """A message's own comes first: a client's headers may be those of an earlier run's session."""
    own = meta.get("tracestate")
    return [*([own] if isinstance(own, str) else []), *request.headers.getlist("tracestate")]


@dataclass
class _Granted:
    harness: Harness
    request: Request
    agent: str
    name: str

    def grant(self, meta: Json) -> Grant:
        states = tracestates(self.request, meta)
        grant = self.harness.grants.find(http.bearer(self.request), states)
        trace.join(grant.run.trace.trace_id)
        return grant


class ServerTools(_Granted):
    """Those tools of one MCP server that the profile gives the agent."""

    async def tools(self) -> list[Json]:
        try:
            return await self.harness.snapshot.offered_tools(self.agent, self.name)
        except AgentFailed as failed:
            raise Refused("card-unavailable", failed.failure.detail) from None

    async def call(self, tool: str, arguments: Json, meta: Json) -> Json:
        name, unsent = f"{self.name}.{tool}", http.unsent(self.request)
        answer = await self.grant(meta).tool(name, arguments, unsent)
        return error_result(answer) if isinstance(answer, str) else result_of(answer)


def _tool(name: str, description: str, **properties: Json) -> Json:
    """The first property is required."""
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    hints = {"readOnlyHint": True, "openWorldHint": False}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": hints}


_SOURCE = {"type": "string", "description": "One source's name. Leave it out to use them all."}
_SOURCE_TOOLS = (
    _tool(
        "search",
        "Search the institution's own documents and records by keywords, and get the best matches "
        "in full. Name the id of each record on which your answer rests.",
        query={"type": "string", "maxLength": MAX_QUERY_LENGTH, "description": "Words to find."},
        source=_SOURCE,
        limit={"type": "integer", "minimum": 1, "maximum": MAX_HITS, "default": DEFAULT_HITS},
    ),
    _tool(
        "read",
        "Read one of the institution's own documents or records, whose id you know.",
        id={"type": "string", "description": "The record's id, exactly as search gives it."},
        source=_SOURCE,
    ),
)
_SCHEMAS = {tool["name"]: Schema(tool["inputSchema"]) for tool in _SOURCE_TOOLS}


class SourceTools(_Granted):
    """The pinned sources. Each record that an agent gets here is witnessed evidence of its run."""

    async def tools(self) -> list[Json]:
        snapshot = self.harness.snapshot
        if (terms := snapshot.profile.agents.get(self.agent)) is None:
            return []
        # One list serves every caller's runs, so it names no source that is closed to some.
        pins = (source.pin for source in snapshot.sources.only(terms.sources))
        names = ", ".join(pin.snapshot_refs[0] for pin in pins if not (pin.scope or pin.tenants))
        more = f" The sources include {names}." if names else ""
        return [tool | {"description": tool["description"] + more} for tool in _SOURCE_TOOLS]

    async def call(self, tool: str, arguments: Json, meta: Json) -> Json:
        grant, start = self.grant(meta), stamp()
        try:
            result = json_result(await self._found(grant, tool, arguments))
        except Refused as refused:
            grant.told(refused.detail)
            grant.witness("tool_refused", start, {"error.type": refused.slug})
            raise
        grant.told(result["content"][0]["text"])
        return result

    async def _found(self, grant: Grant, tool: str, arguments: Json) -> Json:
        if tool not in _SCHEMAS:
            raise Refused("not-found", f"there is no tool {tool[:80]!r}; use search or read")
        given = {name: value for name, value in arguments.items() if value is not None}
        for fault in _SCHEMAS[tool].faults(given):
            raise Refused("invalid-params", f"{fault.pointer('arguments')}: {fault.message}")
        sources = _named(grant, given.get("source", ""))
        if tool == "read":
            holding = [ref for ref, source in sources.items() if source.get(given["id"])]
            if len(holding) > 1:
                detail = f"several sources have this id; give source as one of {', '.join(holding)}"
                raise Refused("invalid-params", detail)
            return _shown(await grant.record(next(iter(holding or sources)), given["id"]))
        limit = int(given.get("limit", DEFAULT_HITS))
        ranked = [await grant.search(ref, given["query"], limit) for ref in sources]
        # Scores of different sources do not compare, so their best matches take turns.
        hits = [_shown(hit) for rank in zip_longest(*ranked) for hit in rank if hit]
        return {"results": hits}


def _named(grant: Grant, name: str) -> dict[str, Source]:
    """By ref, the run's sources that have this ref or name. With no name, all that it may read."""
    case = grant.run.case
    readable = {s.pin.snapshot_refs[0]: s for s in case.sources if case.may_read(s.pin.scope)}
    named = {
        first: source
        for first, source in readable.items()
        for ref in source.pin.snapshot_refs
        if name in ("", ref, ref.partition(":")[0])
    }
    if not named:
        known = f"the sources are {', '.join(readable)}" if readable else "this run has none"
        raise Refused("forbidden", f"there is no such source to read; {known}")
    return named


def _shown(record: Json) -> Json:
    named = {"id": record["source_id"], "source": record["snapshot_ref"]}
    return {**named, "content": record["content"], "content_hash": record["content_hash"]}
