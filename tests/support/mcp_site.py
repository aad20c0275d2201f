"""A served deployment with MCP servers, and an agent whose calls of them a test makes itself."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from starlette.responses import JSONResponse

from support import tool_server
from support.doubles import serving
from support.processes import eventually

KEY = "key-of-the-helpdesk-0123456789abcdef"
KEYED = {"key": {"file": "helpdesk.key"}}
"""For the agent's entry. `with_tools` writes the file."""


@contextmanager
def served(version="2026-07-28", port=0, instead=lambda headers: None):
    """`instead` may give a response that takes the server's place."""
    server = tool_server.library()
    app, server.connections = server.streamable_http_app(), []

    async def front(scope, receive, send):
        headers = {k.decode(): v.decode() for k, v in scope.get("headers", ())}
        answer = instead(headers) or app
        server.connections.append(scope.get("client"))
        if headers.get("mcp-protocol-version", "") > version:
            error = {"code": -32600, "message": "Bad Request: Missing session ID"}
            answer = JSONResponse({"jsonrpc": "2.0", "id": "x", "error": error}, 400)
        await answer(scope, receive, send)

    with serving(lambda url: front, port) as url:
        server.url = f"{url}/mcp"
        yield server


def with_tools(deployment, **servers):
    (deployment.folder / "helpdesk.key").write_text(KEY)
    deployment.write("tools.yaml", {"servers": [{"name": n, **e} for n, e in servers.items()]})
    return deployment


@contextmanager
def live_run(deployment, agent, headers=None):
    """A run of `helpdesk`, an `SdkAgent`, while the block lasts. Then it has `envelope`."""
    name = uuid.uuid4().hex
    asked = {"schema_class": "Message", "message_text": f"wait {name}"}

    def received():
        return [h for m, h in agent.received if m["parts"][0]["text"] == asked["message_text"]]

    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(deployment.envelope, "helpdesk", asked, headers=headers)
        try:
            run = SimpleNamespace(headers=eventually(received)[0])
            yield run
        finally:
            agent.released.add(name)
        run.envelope = answer.result()


@asynccontextmanager
async def client_of(url, token=KEY, mode="auto", **headers):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}", **headers}) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode, cache=None) as client,
    ):
        yield client
