"""`/mcp` for callers, `/grant/mcp/{server}` for agents, and the metadata that sign-in needs."""

import asyncio
import importlib
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS
from dd_harness.transport import http
from dd_harness.transport.mcp.agents import AgentTools
from dd_harness.transport.mcp.granted import ServerTools, SourceTools
from dd_harness.transport.mcp.toolbox import Toolbox
from dd_harness.upstream.tools_file import SOURCES

METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"


def mcp_routes(site: http.Site) -> list[BaseRoute]:
    async def for_caller(request: Request) -> Toolbox:
        return AgentTools(site, await site.caller(request), request)

    async def for_agent(request: Request) -> Toolbox:
        await site.harness.snapshots.catch_up()
        agent, server = (
            site.harness.grants.holder(http.bearer(request)),
            request.path_params["name"],
        )
        if server == SOURCES:
            return SourceTools(site.harness, request, agent, server)
        if server not in site.harness.snapshot.tools.names:
            raise Refused("not-found", f"tools.yaml has no server named {server[:64]!r}")
        return ServerTools(site.harness, request, agent, server)

    async def metadata(request: Request) -> Response:
        """RFC 9728."""
        if not site.settings.oidc_issuer:
            raise Refused("not-found", "nobody signs in to this server")
        about = {
            "resource": f"{site.url}/mcp",
            "resource_name": "dd-harness",
            "authorization_servers": [site.settings.oidc_issuer],
            "bearer_methods_supported": ["header"],
        }
        return http.json_response(about)

    challenge = f'Bearer resource_metadata="{site.url}{METADATA_PATH}"'
    callers = _Endpoint(site, for_caller, challenge, http.CALLERS)
    agents = _Endpoint(site, for_agent, "Bearer", "tool calls")
    paths = {"/mcp": callers, f"{http.GRANT_PATH}/mcp/{{name}}": agents}
    return [
        *(
            Route(path + slash, endpoint, methods=["POST"])
            for path, endpoint in paths.items()
            for slash in ("", "/")
        ),
        Route(METADATA_PATH, http.answering(metadata)),
    ]


class _Endpoint:
    def __init__(
        self,
        site: http.Site,
        toolbox: Callable[[Request], Awaitable[Toolbox]],
        challenge: str,
        kind: str,
    ) -> None:
        self._site = site
        self._toolbox = toolbox
        self._challenge = challenge
        self._kind = kind
        self._sdk: Any = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            toolbox = await self._toolbox(request)
            message = await self._site.body(request, self._kind)
        except Exception as error:
            refused = self._site.counted(request, http.as_refusal(error))
            return await refusal(refused, self._challenge)(scope, receive, send)
        if self._sdk is None:  # it takes most of a second, which no other call should wait for
            name = "dd_harness.transport.mcp.endpoint"
            self._sdk = await asyncio.to_thread(importlib.import_module, name)
        await self._sdk.serve(toolbox, message, request, send)
        return None


def refusal(refused: Refused, challenge: str = "Bearer") -> Response:
    """As a JSON-RPC error, which is what MCP's clients show to their users."""
    headers = http.refusal_headers(refused)
    if refused.status == 401:
        headers["WWW-Authenticate"] = challenge
    code = PROBLEMS[refused.slug].rpc
    error = {"code": code, "message": refused.detail, "data": refused.problem}
    body = {"jsonrpc": "2.0", "id": None, "error": error}
    return http.json_response(body, refused.status, headers)
