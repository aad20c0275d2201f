"""Answers one MCP request from a toolbox, through the official SDK, in the client's version."""

import sys
from importlib.metadata import version
from typing import Any

import orjson
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import Message, Send

from dd_harness.base.room import Page, heavy, is_large
from dd_harness.transport import http
from dd_harness.transport.mcp.toolbox import Toolbox, error_result
from dd_harness.upstream.packing import Parcels
from dd_sdk.documents import Json

_VERSION = version("dd-harness")


async def serve(toolbox: Toolbox, message: Any, request: Request, send: Send) -> None:
    """`message` is the request's body, which has passed the server's own limits."""
    # The SDK compares `Mcp-Param` headers with the arguments, and lists every tool to do so.
    mirrored = any(name.startswith("mcp-param-") for name in request.headers)
    arguments, parcels, start = list[Json](), Parcels(), dict[str, Any]()
    match message:
        case {"method": "tools/call", "params": {"arguments": dict(given)} as asked}:
            if not mirrored and is_large(given):  # else it would only copy them
                arguments, message = [given], message | {"params": asked | {"arguments": {}}}

    async def list_tools(context: ServerRequestContext[Any], params: Any) -> Any:
        try:
            return _page_of(await toolbox.tools(), params and params.cursor)
        except MCPError:
            raise
        except Exception as error:
            raise MCPError(types.INTERNAL_ERROR, http.as_refusal(error).detail) from None

    async def call_tool(context: ServerRequestContext[Any], params: Any) -> Any:
        try:
            given = arguments.pop() if arguments else params.arguments or {}
            result = await toolbox.call(params.name, given, params.meta or {})
            if is_large(result):
                result = await heavy(parcels.packed_result, result)
        except Exception as error:
            refused = http.as_refusal(error)
            result = error_result(refused.detail) | {"_meta": {"dd.problem": refused.problem}}
        return {**result, "resultType": "complete"}

    async def answer(sent: Message) -> None:
        """The SDK sends a result in one piece."""
        if not parcels:
            await send(sent)
        elif sent["type"] == "http.response.start":
            start.update(sent)
        else:
            body = await heavy(parcels.unpacked, sent["body"])
            MutableHeaders(scope=start)["content-length"] = str(len(body))
            await send(start)
            await send({**sent, "body": body})

    server = Server(
        toolbox.name,
        version=_VERSION,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=None if mirrored else lambda name: None,
    )
    server.middleware.clear()  # its spans would repeat the run's own
    manager = StreamableHTTPSessionManager(
        server, json_response=True, stateless=True, max_request_body_size=sys.maxsize
    )
    try:
        async with manager.run():
            receive = http.replaying(orjson.dumps(message), request.receive)
            await manager.handle_request(request.scope, receive, answer)
    finally:
        parcels.clear()


def _page_of(tools: list[Json], cursor: str | None) -> types.ListToolsResult:
    """A cursor is the name of its page's first tool, so it holds though others come and go."""
    names = [tool["name"] for tool in tools]
    if cursor and cursor not in names:
        raise MCPError(types.INVALID_PARAMS, "the cursor names no tool; list them from the start")
    start = names.index(cursor) if cursor else 0
    page = Page(len(tools)).of(tools[start:])
    following = next(iter(names[start + len(page) :]), None)
    return types.ListToolsResult.model_validate({"tools": page, "nextCursor": following})
