"""`agents.yaml`: which agents there are, and how each is run."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dd_harness.base.config import ConfigFile, Mistake, Section, Words
from dd_harness.base.retry import Retry
from dd_harness.base.urls import HttpUrl
from dd_harness.upstream.breaker import BreakerOptions
from dd_harness.upstream.credentials import HEADER_NAME, Auth, Secret, Tls

_CALLERS_OWN = re.compile(
    r"(.*-)?(authorization|cookie2?|(access|auth|id|refresh)-?token)|x-goog-iap-.*|.*jwt-assertion"
    r"|x-amzn-oidc-.*"
)
"""The caller's credentials, also as a sign-in proxy passes them on."""
_THE_CONNECTIONS = re.compile(
    r"host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|range|traceparent"
    r"|accept(-encoding)?|(proxy|content|(x-)?a2a)-.*|x-http-method(-override)?"
)


def _agent_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", name):
        raise ValueError("a name stands in URLs, so use up to 128 of A-Z a-z 0-9 . _ -")
    return name


AgentName = Annotated[str, AfterValidator(_agent_name)]


class AgentOptions(Section):
    timeout_s: float = Field(3600, gt=0, le=86400)
    """One deadline for the card, every attempt and the whole reply."""
    silence_s: float | None = Field(None, gt=0, le=86400)
    """How long it may show no progress. By default 300, or no limit if `timeout_s` is set."""
    idempotent: bool = False
    """The same message twice does no harm, so more can be retried."""
    max_concurrency: int = Field(128, ge=1, le=100_000)
    """Calls to it at one time."""
    grant: bool = False
    """Sends a plain agent a grant with each message. A contract agent always has one."""
    pseudonym: bool = False
    """Sends it a stable pseudonym of the caller, as `dd.caller` in the message's metadata."""
    boundary: Literal["local", "external"] = "local"
    """`external` applies `privacy.external` to what it is sent."""

    key: Secret | None = None
    """The secret that the agent presents to the harness, to reach its models and tools."""
    traced: bool = False
    """Its calls with `key` carry `tracestate`. Otherwise it gets one run at a time."""

    @cached_property
    def key_value(self) -> str | None:
        return self.key.read("key") if self.key and not getattr(self, "disabled", False) else None

    @model_validator(mode="after")
    def _key_is_there(self) -> Self:
        if self.traced and not self.key:
            raise Mistake("traced does nothing without a key; give the agent one", "traced")
        _ = self.key_value
        return self

    @property
    def patience_s(self) -> float:
        """The limit on silence that applies."""
        return self.silence_s or (math.inf if "timeout_s" in self.model_fields_set else 300)


class AgentEntry(AgentOptions):
    name: AgentName
    """Its id, here, in the profile and in `/agents/{name}/`."""
    url: HttpUrl
    """Its base URL, or its card's whole URL."""
    disabled: bool = False
    """Nothing is sent to it, and its secrets are not read."""
    endpoint: HttpUrl | None = None
    """The URL to call, in place of the one on its card."""
    allow_origins: tuple[HttpUrl, ...] = ()
    """Other origins on which its card may place the endpoint. They get its credentials."""
    streaming: bool = True
    """`false` asks for no stream, for an agent whose card promises one wrongly."""
    max_reply_bytes: int = Field(16 * 2**20, ge=1024, le=2**28)
    """The size of one reply or one whole stream. Files travel as base64, which takes a third
    more."""
    card_refresh_s: float = Field(60, gt=0, le=86400)
    """The age at which its card is fetched again."""
    card_grace_s: float = Field(300, ge=0, le=86400)
    """How much longer a card is used while no new one can be fetched."""
    auth: Auth = Auth()
    """The credentials that the harness presents to it."""
    tls: Tls | None = None
    """Its authority, and the harness's client certificate."""
    forward_headers: Words = ()
    """The caller's headers that it gets."""
    retry: Retry = Retry()
    """How often a request is sent again."""
    breaker: BreakerOptions = BreakerOptions()
    """Stops calls to it while it keeps failing."""

    @model_validator(mode="after")
    def _headers_may_pass(self) -> Self:
        key = self.auth.api_key.header if self.auth.api_key else ""
        for position, name in enumerate(self.forward_headers):
            # CGI and its heirs read an underscore as a hyphen.
            usual = name.lower().replace("_", "-")
            if not HEADER_NAME.fullmatch(name):
                why = "it is not the name of one header"
            elif _CALLERS_OWN.fullmatch(usual):
                why = "a caller's credentials reach no agent; give the harness its own under auth"
            elif _THE_CONNECTIONS.fullmatch(usual) or usual == key.lower().replace("_", "-"):
                why = "the harness sets it itself"
            else:
                continue
            raise Mistake(f"{name[:60]!r} cannot be forwarded: {why}", "forward_headers", position)
        return self

    @model_validator(mode="after")
    def _credentials_are_there(self) -> Self:
        if self.tls and not self.url.lower().startswith("https:") and not self.auth.oauth:
            raise Mistake(f"{self.name!r} has tls, but its url is not https", "tls")
        if not self.disabled:  # so that switching an agent off needs none of its secrets
            self.auth.check("auth")
            if self.tls:
                self.tls.context("tls")
        return self


class AgentsFile(Section):
    agents: tuple[AgentEntry, ...] = ()
    """The agents, and how to reach them."""

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names: set[str] = set()
        keys: dict[str, str] = {}
        for position, entry in enumerate(self.agents):
            if entry.name in names:
                cause = f"two agents are named {entry.name!r}; rename one"
                raise Mistake(cause, "agents", position, "name")
            names.add(entry.name)
            if entry.key_value and keys.setdefault(entry.key_value, entry.name) != entry.name:
                cause = (
                    f"{entry.name!r} has the key of {keys[entry.key_value]!r}; give each its own"
                )
                raise Mistake(cause, "agents", position, "key")
        return self


def load_agents(path: Path) -> tuple[AgentEntry, ...]:
    return ConfigFile(path).read(AgentsFile).agents
