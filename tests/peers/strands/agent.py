"""`python agent.py PORT`: a helpdesk on Strands Agents. It knows no harness."""

import os
import sys

from strands import Agent
from strands.models.openai import OpenAIModel
from strands.multiagent.a2a import A2AServer
from strands.tools.mcp import MCPClient

key = os.environ["API_KEY"]
client = {"base_url": os.environ["MODEL_URL"], "api_key": key}
model = OpenAIModel(client_args=client, model_id="gemma3")

with MCPClient(url=os.environ["MCP_URL"], headers={"Authorization": f"Bearer {key}"}) as library:
    tools = library.list_tools_sync()

    def helpdesk(context_id):
        purpose = "Help researchers with their data."
        about = {"name": "helpdesk", "description": purpose, "system_prompt": purpose}
        return Agent(model=model, tools=tools, callback_handler=None, **about)

    A2AServer(agent_factory=helpdesk, port=int(sys.argv[1])).serve(log_level="warning")
