"""The cards that the harness serves."""

import asyncio
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response

from dd_harness.agents.events import Agent, AgentFailed
from dd_harness.transport import http
from dd_sdk.documents import Json

_PATIENCE_S = 1.0
"""How long the harness's card waits for an agent to describe itself."""


class Cards:
    def __init__(self, site: http.Site) -> None:
        self._site = site

    async def own(self, request: Request) -> Response:
        snapshot = self._site.conductor.snapshot
        schemes = self._site.identity.security_schemes()
        interface = {"protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        card: Json = {
            "name": "dd-harness",
            "description": f"Governed access to agents under {snapshot.profile.ref}.",
            "version": version("dd-harness"),
            "supportedInterfaces": [{"url": f"{self._site.url}/a2a", **interface}],
            "capabilities": {"streaming": True},
            "defaultInputModes": ["application/json"],
            "defaultOutputModes": ["application/json"],
            "skills": await asyncio.gather(*map(self._skill, snapshot.permitted())),
        }
        if schemes:
            card["securitySchemes"] = schemes
            card["securityRequirements"] = [{"schemes": {name: {}}} for name in schemes]
        return http.json_response(card)

    async def _skill(self, agent: Agent) -> Json:
        action = self._site.conductor.snapshot.profile.agents[agent.name].action_class
        try:
            async with asyncio.timeout(_PATIENCE_S):
                described = (await agent.card()).document.get("description")
        except (AgentFailed, TimeoutError):
            described = None
        description = described or f"The agent {agent.name}."
        return {"id": agent.name, "name": agent.name, "description": description, "tags": [action]}
