"""What both bindings make of a request before its operation, and of an error after it."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from starlette.requests import Request

from dd_harness.base.cached import cached_property
from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS
from dd_harness.base.room import Unsent
from dd_harness.conductor.grants import Grant
from dd_harness.domain.a2a import REASONS, Malformed
from dd_harness.domain.principal import Principal
from dd_harness.transport import http
from dd_sdk.documents import Json

MAX_EXTENSIONS = 32

_VERSION = re.compile(r"1|(1\.0|0\.3)(\.\d+)?")


@dataclass(frozen=True)
class Visit:
    """Who calls, at which endpoint, and in which dialect."""

    caller: Principal
    agent: str | None
    """The agent that `/agents/{name}/` presents as itself; `None` at `/a2a`."""
    headers: Mapping[str, str]
    unsent: Unsent
    dialect: tuple[str, str] = ("JSONRPC", "1")
    """A key of `DIALECTS`."""
    grant: Grant | None = None
    """Where an agent delegates the call, for the principal of its own run."""

    @property
    def direct(self) -> bool:
        return self.agent is not None

    @cached_property
    def extensions(self) -> list[str]:
        """The URIs of the extensions that the caller asks for."""
        said = self.headers.get("a2a-extensions") or self.headers.get("x-a2a-extensions", "")
        uris = said.replace(",", " ").split()
        if len(uris) > MAX_EXTENSIONS or not said.isascii():
            raise Malformed(f"A2A-Extensions must hold at most {MAX_EXTENSIONS} URIs, in ASCII")
        return uris


Visitor = Callable[[Request], Awaitable[Visit]]
"""Names the caller of a request, or refuses it."""


def asked_version(request: Request) -> str:
    given = request.headers.get("a2a-version")
    return (request.query_params.get("A2A-Version", "") if given is None else given).strip()


def check_version(request: Request) -> None:
    """The method's name or the path says which version is spoken, so any that we know will do."""
    asked = asked_version(request)
    if asked and not _VERSION.fullmatch(asked):
        raise Refused("version-not-supported", "send A2A-Version: 1.0 or 0.3")


def refusal_of(error: Exception) -> Refused:
    if isinstance(error, Malformed):
        return Refused("invalid-params", str(error))
    return http.as_refusal(error)


def error_info(refused: Refused) -> Json:
    return {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": REASONS[PROBLEMS[refused.slug].rpc],
        "domain": "a2a-protocol.org",
        "metadata": {"slug": refused.slug, **refused.metadata},
    }
