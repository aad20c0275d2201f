"""Answers one MCP request from a toolbox, through the official SDK, in the client's version."""

import sys
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.types import Send

from dd_harness.transport import http
from dd_harness.transport.mcp.toolbox import Toolbox, error_result

_VERSION = version("dd-harness")


async def serve(toolbox: Toolbox, request: Request, send: Send) -> None:
    """The request's body has passed the server's own limits."""

    async def list_tools(context: ServerRequestContext[Any], params: Any) -> Any:
        try:
            return types.ListToolsResult.model_validate({"tools": await toolbox.tools()})
        except Exception as error:
            raise MCPError(types.INTERNAL_ERROR, http.as_refusal(error).detail) from None

    async def call_tool(context: ServerRequestContext[Any], params: Any) -> Any:
        try:
            result = await toolbox.call(params.name, params.arguments or {}, params.meta or {})
        except Exception as error:
            refused = http.as_refusal(error)
            result = error_result(refused.detail) | {"_meta": {"dd.problem": refused.problem}}
        return {**result, "resultType": "complete"}

    # The SDK compares `Mcp-Param` headers with the arguments, and lists every tool to do so.
    mirrored = any(name.startswith("mcp-param-") for name in request.headers)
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
    async with manager.run():
        await manager.handle_request(request.scope, request.receive, send)
