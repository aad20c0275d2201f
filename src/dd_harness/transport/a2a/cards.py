"""Writes, signs and serves the cards: the harness's own, and each permitted agent's."""

import asyncio
import copy
import hashlib
import logging
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import formatdate, parsedate_to_datetime
from importlib.metadata import version
from typing import Any, Protocol, runtime_checkable
from urllib.parse import urlsplit

import orjson
from starlette.requests import Request
from starlette.responses import Response

from dd_harness.base.errors import Refused
from dd_harness.domain.a2a import DIALECTS
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent, AgentFailed
from dd_harness.transport import http
from dd_harness.transport.a2a.context import Visit, asked_version
from dd_sdk.contract import AGENT_SPEC
from dd_sdk.documents import Json

_REQUIRED = {
    "description": "",
    "version": "",
    "defaultInputModes": [],
    "defaultOutputModes": [],
    "skills": [],
}
_REQUIRED_OF_SKILL = {"id": "", "name": "", "description": "", "tags": []}
_SCHEME_TYPES = {"openIdConnectSecurityScheme": "openIdConnect", "httpAuthSecurityScheme": "http"}


def presented(name: str, theirs: Json, base: str, addresses: Iterable[str]) -> Json:
    """What an agent's card says of the agent, with nothing of where it is or how it signs in.

    `base` takes the place of any link in its text to the hosts of `addresses` or of its interfaces.
    """
    card: Json = {"name": theirs.get("name") or name} | _with_defaults(theirs, _REQUIRED)
    card["skills"] = [
        _with_defaults(skill, _REQUIRED_OF_SKILL)
        | {key: skill[key] for key in ("examples", "inputModes", "outputModes") if key in skill}
        for skill in card["skills"]
    ]
    if organization := theirs.get("provider", {}).get("organization"):
        card["provider"] = {"organization": organization, "url": base}
    card["capabilities"] = {}
    if extensions := declared_extensions(theirs):
        card["capabilities"]["extensions"] = extensions
    endpoints = (offered.get("url", "") for offered in theirs.get("supportedInterfaces", ()))
    links = _links_to([*addresses, *endpoints])
    return dict(_relinked(card, links, base)) if links else card


def declared_extensions(theirs: Json) -> list[Json]:
    """The harness speaks the agent spec for the caller, so that one is never required of them."""
    return [
        {key: extension[key] for key in ("uri", "description", "params") if extension.get(key)}
        | ({"required": True} if extension.get("required") and uri != AGENT_SPEC else {})
        for extension in theirs.get("capabilities", {}).get("extensions", ())
        if (uri := extension.get("uri"))
    ]


def served_at(card: Json, endpoint: str, capabilities: Json, schemes: Json) -> Json:
    """The card with the harness's own interfaces, capabilities and security."""
    interfaces = [
        {"url": endpoint, "protocolBinding": binding, "protocolVersion": dialect.version}
        for (binding, _), dialect in DIALECTS.items()
    ]
    card = {**card, "supportedInterfaces": interfaces}
    card["capabilities"] = card.get("capabilities", {}) | capabilities
    if schemes:
        card["securitySchemes"] = schemes
        card["securityRequirements"] = [{"schemes": {name: {}}} for name in schemes]
    return card


def with_legacy_fields(card: Json) -> Json:
    """The card with what 0.3 looks for beside what 1.0 does. Each ignores the other's fields."""
    legacy = [
        {"url": offered["url"], "transport": offered["protocolBinding"]}
        for offered in card["supportedInterfaces"]
        if offered["protocolVersion"] == "0.3"
    ]
    card = card | {
        "protocolVersion": "0.3.0",
        "url": legacy[0]["url"],
        "preferredTransport": legacy[0]["transport"],
        "additionalInterfaces": legacy,
    }
    if card["capabilities"].get("extendedAgentCard"):
        card["supportsAuthenticatedExtendedCard"] = True
    if schemes := card.get("securitySchemes"):
        card["security"] = [{name: []} for name in schemes]
        card["securitySchemes"] = {
            name: {**scheme, "type": _SCHEME_TYPES[kind], **inner}
            for name, scheme in schemes.items()
            for kind, inner in scheme.items()
        }
    return card


def _is_go(headers: Mapping[str, str]) -> bool:
    return headers.get("user-agent", "").startswith("Go-http-client/")


def _for_go(card: Json) -> Json:
    """Go's SDK reads a requirement's scopes only as a bare list, which the others refuse.

    It sends no token for an OpenID Connect scheme by itself, so it has no use for the requirement.
    """
    return {name: value for name, value in card.items() if name != "securityRequirements"}


def _with_defaults(given: Json, defaults: Json) -> Json:
    """ProtoJSON leaves out an empty field even where it is required."""
    return {name: given.get(name, default) for name, default in defaults.items()}


def _links_to(addresses: Iterable[str]) -> re.Pattern[str] | None:
    hosts = set()
    for address in filter(None, addresses):
        with suppress(ValueError):  # a gRPC interface has no scheme
            parts = urlsplit(address if "://" in address else f"//{address}")
            hosts.add(re.escape(parts.hostname or ""))
    if not (named := "|".join(sorted(hosts - {""}))):
        return None
    host = rf"\[?(?:{named})\]?"
    # Without a scheme or a port, a host such as "search" may be just a word.
    start = rf"\w+://{host}(?::\d+)?(?![\w-]|\.\w)|(?<![\w.-]){host}:\d+"
    return re.compile(rf"(?:{start})(?:[/?#][^\s\"'<>)]*)?", re.IGNORECASE)


def _relinked(value: Any, links: re.Pattern[str], base: str) -> Any:
    """An extension's `uri` is its name, which both sides must spell alike, so it stays."""
    if isinstance(value, str):
        return links.sub(lambda _: base, value)
    if isinstance(value, list):
        return [_relinked(item, links, base) for item in value]
    if isinstance(value, dict):
        return {k: v if k == "uri" else _relinked(v, links, base) for k, v in value.items()}
    return value


MAX_AGE_S = 60

# The SDK warns at each signing of a card that has a skill with no tags, as Strands' cards do.
logging.getLogger("a2a.utils.proto_utils").setLevel(logging.ERROR)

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
        self._served: dict[tuple[str | None, bool, bool], _Served] = {}

    async def answer(self, request: Request) -> Response:
        name = request.path_params.get("name")
        if name is None:
            card = await self._own()
        else:
            agent = self._agent(name)
            card = self._of(agent, await _card(agent))
        # A client that names no version speaks 0.3, says the specification.
        legacy = self._site.settings.legacy_cards and not asked_version(request).startswith("1")
        card, go = with_legacy_fields(card) if legacy else card, _is_go(request.headers)
        served = self._kept((name, legacy, go), _for_go(card) if go else card)
        headers = {
            "ETag": served.etag,
            "Last-Modified": formatdate(served.modified, usegmt=True),
            "Cache-Control": f"public, max-age={MAX_AGE_S}",
            "Vary": "A2A-Version, User-Agent",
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
        card = with_legacy_fields(card) if visit.dialect[1] == "0" else card
        return self._signed(_for_go(card) if _is_go(visit.headers) else card)

    async def _own(self) -> Json:
        snapshot = self._site.harness.snapshot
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
        snapshot = self._site.harness.snapshot
        if name not in snapshot.agents or name not in snapshot.profile.agents:
            raise Refused("unknown-agent", f"there is no agent named {name[:128]!r}")
        return snapshot.agents[name]

    def _of(self, agent: Agent, theirs: Card) -> Json:
        base = f"{self._site.url}/agents/{agent.name}"
        addresses = [getattr(agent.options, "url", "")]
        card = presented(agent.name, theirs.document, base, addresses)
        extended = isinstance(agent, _Extended) and theirs.can("extendedAgentCard")
        return self._at(base, card, extended=extended)

    def _at(self, base: str, card: Json, *, extended: bool) -> Json:
        can = {"streaming": True, "pushNotifications": bool(self._site.settings.push_hosts)}
        can |= {"extendedAgentCard": True} if extended else {}
        return served_at(card, f"{base}/a2a", can, self._site.identity.security_schemes())

    def _kept(self, which: tuple[str | None, bool, bool], card: Json) -> _Served:
        """Signed again only when the card or the key has changed."""
        content = orjson.dumps([card, self._site.harness.store.keys.public_jwk["kid"]])
        etag, old = f'"{hashlib.sha256(content).hexdigest()[:32]}"', self._served.get(which)
        if old is None or old.etag != etag:
            modified = max(int(time.time()), old.modified + 1 if old else 0)
            self._served[which] = _Served(etag, modified, orjson.dumps(self._signed(card)))
        return self._served[which]

    def _signed(self, card: Json) -> Json:
        # The SDK is slow to import, and a server should not wait for it to start.
        from a2a.client.card_resolver import parse_agent_card
        from a2a.utils.signing import create_agent_card_signer

        keys = self._site.harness.store.keys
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
