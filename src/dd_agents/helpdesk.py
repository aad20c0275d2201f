"""`python -m dd_agents.helpdesk`: a plain A2A agent, which lets a model call an MCP server's tools.

Like an agent made with any framework, it knows nothing of the harness. It is governed because its
three settings point there: the model's URL, the MCP server's URL, and a key.
"""

import argparse
import json
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import uvicorn
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dd_sdk.documents import Json

MAX_TURNS = 8
TIMEOUT_S = 60


@dataclass(frozen=True)
class Helpdesk:
    model_url: str
    mcp_url: str
    key: str

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"}

    def app(self) -> Starlette:
        card = Route("/.well-known/agent-card.json", self.card)
        return Starlette(routes=[card, Route("/a2a", self.rpc, methods=["POST"])])

    async def answer(self, question: str) -> str:
        async with (
            httpx2.AsyncClient(headers=self.headers, timeout=TIMEOUT_S, trust_env=False) as http,
            Client(streamable_http_client(self.mcp_url, http_client=http)) as server,
        ):
            functions = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.input_schema,
                }
                for tool in (await server.list_tools()).tools
            ]
            tools = [{"type": "function", "function": function} for function in functions]
            messages: list[Json] = [{"role": "user", "content": question}]
            for _ in range(MAX_TURNS):
                asked = {"model": "default", "messages": messages, "tools": tools}
                reply = await http.post(f"{self.model_url}/chat/completions", json=asked)
                messages.append(said := reply.raise_for_status().json()["choices"][0]["message"])
                if not said.get("tool_calls"):
                    return str(said["content"])
                messages += [await _result_of(call, server) for call in said["tool_calls"]]
        return "I could not finish that."

    async def card(self, request: Request) -> Response:
        interface = {"url": f"{request.base_url}a2a", "protocolBinding": "JSONRPC"}
        about = "Finds policies on research data, and deletes datasets."
        return JSONResponse(
            {
                "name": "helpdesk",
                "description": about,
                "version": "1.0.0",
                "supportedInterfaces": [interface | {"protocolVersion": "1.0"}],
                "capabilities": {},
                "defaultInputModes": ["text/plain"],
                "defaultOutputModes": ["text/plain"],
                "skills": [{"id": "help", "name": "Help", "description": about, "tags": ["data"]}],
            }
        )

    async def rpc(self, request: Request) -> Response:
        call = await request.json()
        head = {"jsonrpc": "2.0", "id": call.get("id")}
        if call.get("method") != "SendMessage":
            return JSONResponse(head | {"error": {"code": -32601, "message": "use SendMessage"}})
        question = "\n".join(part.get("text", "") for part in call["params"]["message"]["parts"])
        parts = [{"text": await self.answer(question)}]
        message = {"messageId": str(uuid.uuid4()), "role": "ROLE_AGENT", "parts": parts}
        return JSONResponse(head | {"result": {"message": message}})


async def _result_of(call: Json, server: Client) -> Json:
    function = call["function"]
    result = await server.call_tool(function["name"], json.loads(function["arguments"]))
    text = "\n".join(block.text for block in result.content if isinstance(block, TextContent))
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


def main() -> None:
    parser = argparse.ArgumentParser("python -m dd_agents.helpdesk", description=__doc__)
    parser.add_argument("--model-url", required=True, help="the base URL of OpenAI's API")
    parser.add_argument("--mcp-url", required=True)
    parser.add_argument("--key-file", required=True, type=Path)
    parser.add_argument("--port", type=int, default=8107, help="0 takes a free one")
    given = parser.parse_args()
    agent = Helpdesk(given.model_url, given.mcp_url, given.key_file.read_text().strip())
    listener = socket.create_server(("127.0.0.1", given.port))
    print(f"helpdesk is serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(agent.app(), ws="none", log_level="warning")
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
