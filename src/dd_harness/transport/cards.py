"""Serves the cards: the harness's own, and each permitted agent's. All are signed."""

import asyncio
import copy
import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate, parsedate_to_datetime
from importlib.metadata import version
from typing import Any, Protocol, runtime_checkable

import orjson
from starlette.requests import Request
from starlette.responses import Response

from dd_harness.agents.cards import Card
from dd_harness.agents.events import Agent, AgentFailed
from dd_harness.errors import Refused
from dd_harness.protocol import cards
from dd_harness.transport import http
from dd_harness.transport.visit import Visit, asked_version
from dd_sdk.documents import Json

MAX_AGE_S = 60

_PATIENCE_S = 1.0
"""How long the harness's card waits for an agent to describe itself."""


@runtime_checkable
class _Extended(Protocol):
    async def extended_card(self) -> Card: ...


@dataclass(frozen=True)
class _Served:
    etag: str
    modified: int
    body: bytes


class Cards:
    def __init__(self, site: http.Site) -> None:
        self._site = site
        self._version = version("dd-harness")
        self._served: dict[tuple[str | None, bool], _Served] = {}

    async def answer(self, request: Request) -> Response:
        name = request.path_params.get("name")
        if name is None:
            card = await self._own()
        else:
            agent = self._agent(name)
            card = self._of(agent, await _card(agent))
        # A client that names no version speaks 0.3, says the specification.
        legacy = self._site.settings.legacy_cards and not asked_version(request).startswith("1")
        served = self._kept((name, legacy), cards.with_legacy_fields(card) if legacy else card)
        headers = {
            "ETag": served.etag,
            "Last-Modified": formatdate(served.modified, usegmt=True),
            "Cache-Control": f"public, max-age={MAX_AGE_S}",
            "Vary": "A2A-Version",
        }
        if _unchanged(request, served):
            return Response(status_code=304, headers=headers)
        return Response(served.body, headers=headers, media_type="application/json")

    async def extended(self, params: Json, visit: Visit) -> Json:
        agent = self._agent(visit.agent) if visit.agent else None
        if not isinstance(agent, _Extended) or not (await _card(agent)).can("extendedAgentCard"):
            raise Refused("unsupported-operation", "the card offers no extended card")
        try:
            card = self._of(agent, await agent.extended_card())
        except AgentFailed as failed:
            if (failed.failure.found or {}).get("code") in (-32004, -32007):
                raise Refused("no-extended-card", "the agent has no extended card") from None
            raise Refused("card-unavailable", failed.failure.detail) from None
        return self._signed(cards.with_legacy_fields(card) if visit.dialect[1] == "0" else card)

    async def _own(self) -> Json:
        snapshot = self._site.conductor.snapshot
        skills = (
            self._skill(agent, snapshot.profile.agents[agent.name].action_class)
            for agent in snapshot.permitted()
        )
        card = {
            "name": "dd-harness",
            "description": f"Governed access to agents under {snapshot.profile.ref}.",
            "version": self._version,
            "defaultInputModes": ["application/json"],
            "defaultOutputModes": ["application/json"],
            "skills": await asyncio.gather(*skills),
        }
        return self._at(self._site.url, card, extended=False)

    async def _skill(self, agent: Agent, action_class: str) -> Json:
        described = None
        with suppress(AgentFailed, TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                described = self._of(agent, await agent.card())["description"]
        about = {"name": agent.name, "description": described or f"The agent {agent.name}."}
        return {"id": agent.name, **about, "tags": [action_class]}

    def _agent(self, name: str) -> Agent:
        snapshot = self._site.conductor.snapshot
        if name not in snapshot.agents or name not in snapshot.profile.agents:
            raise Refused("unknown-agent", f"there is no agent named {name[:128]!r}")
        return snapshot.agents[name]

    def _of(self, agent: Agent, theirs: Card) -> Json:
        base = f"{self._site.url}/agents/{agent.name}"
        addresses = [getattr(agent.options, "url", "")]
        card = cards.presented(agent.name, theirs.document, base, addresses)
        extended = isinstance(agent, _Extended) and theirs.can("extendedAgentCard")
        return self._at(base, card, extended=extended)

    def _at(self, base: str, card: Json, *, extended: bool) -> Json:
        can = {"streaming": True, "pushNotifications": bool(self._site.settings.push_hosts)}
        can |= {"extendedAgentCard": True} if extended else {}
        return cards.served_at(card, f"{base}/a2a", can, self._site.identity.security_schemes())

    def _kept(self, which: tuple[str | None, bool], card: Json) -> _Served:
        """Signed again only when the card or the key has changed."""
        content = orjson.dumps([card, self._site.conductor.store.keys.public_jwk["kid"]])
        etag, old = f'"{hashlib.sha256(content).hexdigest()[:32]}"', self._served.get(which)
        if old is None or old.etag != etag:
            modified = max(int(time.time()), old.modified + 1 if old else 0)
            self._served[which] = _Served(etag, modified, orjson.dumps(self._signed(card)))
        return self._served[which]

    def _signed(self, card: Json) -> Json:
        # The SDK is slow to import, and a server should not wait for it to start.
        from a2a.client.card_resolver import parse_agent_card
        from a2a.utils.signing import create_agent_card_signer

        keys = self._site.conductor.store.keys
        key: Any = keys.private_key  # PyJWT takes the key object, though the SDK's type does not
        kid, jku = keys.public_jwk["kid"], f"{self._site.url}/.well-known/jwks.json"
        sign = create_agent_card_signer(
            key, {"alg": "EdDSA", "typ": "JOSE", "kid": kid, "jku": jku}
        )
        (made,) = sign(parse_agent_card(copy.deepcopy(card))).signatures
        return {**card, "signatures": [{"protected": made.protected, "signature": made.signature}]}


async def _card(agent: Agent) -> Card:
    try:
        return await agent.card()
    except AgentFailed as failed:
        raise Refused("card-unavailable", failed.failure.detail) from None


def _unchanged(request: Request, served: _Served) -> bool:
    if (tags := request.headers.get("if-none-match")) is not None:
        return any(tag.strip().removeprefix("W/") in ("*", served.etag) for tag in tags.split(","))
    try:
        since = parsedate_to_datetime(request.headers.get("if-modified-since", ""))
        return served.modified <= since.timestamp()
    except (ValueError, OverflowError):
        return False
