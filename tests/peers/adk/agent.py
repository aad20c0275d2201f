"""`python agent.py PORT`: a helpdesk on Google ADK. It knows no harness."""

import os
import sys

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent
from google.adk.integrations.openai import OpenAILlm
from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams

port, key = int(sys.argv[1]), os.environ["API_KEY"]
library = StreamableHTTPConnectionParams(
    url=os.environ["MCP_URL"], headers={"Authorization": f"Bearer {key}"}, timeout=60
)
agent = Agent(
    name="helpdesk",
    instruction="Help researchers with their data.",
    model=OpenAILlm(model="gemma3", base_url=os.environ["MODEL_URL"], api_key=key),
    tools=[McpToolset(connection_params=library)],
)
uvicorn.run(to_a2a(agent, host="127.0.0.1", port=port), port=port, log_level="warning")
