"""`python agent.py PORT`: a helpdesk on the OpenAI Agents SDK, which uses the Responses API.

That SDK has no A2A server, so the A2A SDK's stands around it. It knows no harness.
"""

import os
import sys
from contextlib import asynccontextmanager

import uvicorn
from a2a.helpers.proto_helpers import new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard
from agents import Agent, OpenAIResponsesModel, Runner
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI
from starlette.applications import Starlette

port, key = int(sys.argv[1]), os.environ["API_KEY"]
library = MCPServerStreamableHttp(
    {"url": os.environ["MCP_URL"], "headers": {"Authorization": f"Bearer {key}"}, "timeout": 60},
    client_session_timeout_seconds=60,
)
model = OpenAIResponsesModel("gemma3", AsyncOpenAI(base_url=os.environ["MODEL_URL"], api_key=key))
purpose = "Help researchers with their data."
agent = Agent("helpdesk", instructions=purpose, model=model, mcp_servers=[library])


class Helpdesk(AgentExecutor):
    async def execute(self, context, event_queue):
        result = await Runner.run(agent, context.get_user_input())
        await event_queue.enqueue_event(new_text_message(result.final_output))

    async def cancel(self, context, event_queue):
        raise NotImplementedError


@asynccontextmanager
async def connected(app):
    async with library:
        yield


interface = {"protocol_binding": "JSONRPC", "protocol_version": "1.0"}
interface["url"] = f"http://127.0.0.1:{port}/a2a"
card = AgentCard(
    name="helpdesk",
    description=purpose,
    version="1",
    supported_interfaces=[interface],
    capabilities={"streaming": False},
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[{"id": "help", "name": "Help", "description": purpose, "tags": ["data"]}],
)
handler = DefaultRequestHandler(Helpdesk(), InMemoryTaskStore(), card)
routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/a2a")]
uvicorn.run(Starlette(routes=routes, lifespan=connected), port=port, log_level="warning")
