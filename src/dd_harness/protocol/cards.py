"""Writes the cards that the harness serves: for 1.0 alone, or for 0.3 to read as well."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from dd_harness.protocol.dialects import DIALECTS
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
