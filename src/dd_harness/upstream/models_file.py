"""`models.yaml`. The notes under its keys become docs/reference.md."""

import ipaddress
import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from dd_harness.base.config import Mistake, Section, Words
from dd_harness.base.urls import HttpUrl, is_loopback
from dd_harness.domain.usage import Price
from dd_harness.upstream.chat import GOVERNED
from dd_harness.upstream.credentials import ApiKey, Auth, Secret, Tls

DEFAULT = "default"
"""As a request's `model`: the first target that the agent may call."""

OLLAMA_CONTEXT = 4096
"""What Ollama gives a model unless it is told otherwise, or has 24 GiB of video memory."""

_INSIDE = re.compile(r"(?!0x)[a-z][\w-]*|.+\.(internal|local|svc)")
"""Names that no public DNS answers for: a container's, or a service's in a cluster."""
_HOST = re.compile(r"(\*\.)?[\w-]+(\.[\w-]+)*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*")
_OVER_HTTP = ("url", "key", "auth", "tls", "retries", "attempt_timeout_s")
_NEEDS = {"openai": ("url", "model"), "anthropic": ("url", "model"), "python": ("callable",)}
_TAKES_NO = {
    "openai": ("callable",),
    "anthropic": ("callable", "max_tokens_field"),
    "python": (*_OVER_HTTP, "max_tokens_field"),
}


def _target_name(name: str) -> str:
    if name == DEFAULT:
        raise ValueError("that stands for an agent's first target, so rename it")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,127}", name):
        raise ValueError("use up to 128 of A-Z a-z 0-9 . _ : / -")
    return name


def _is_inside(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return bool(_INSIDE.fullmatch(host))
    return address.is_private and not address.is_link_local


class TargetEntry(Section):
    name: Annotated[str, AfterValidator(_target_name)]
    """What profiles and agents call it."""
    transport: Literal["openai", "anthropic", "python"]
    """The API that it speaks."""
    boundary: Literal["local", "external"]
    """`local` if prompts stay within the institution."""
    url: HttpUrl | None = None
    """The API's base URL. HTTP is allowed on loopback, and for a local target at a private address
    or name."""
    model: str | None = Field(None, min_length=1, max_length=256)
    """The server's name for the model."""
    callable: str | None = None
    """For `python`: `file.py:function` or `module:function`."""
    key: Secret | None = None
    """The provider's key."""
    auth: Auth | None = None
    """Other credentials, as for an agent."""
    tls: Tls | None = None
    """As for an agent."""
    system: str = ""
    """Follows the file's `system`."""
    timeout_s: float = Field(120, gt=0, le=3600)
    """One deadline for a call and its retries."""
    attempt_timeout_s: float | None = Field(None, gt=0, le=3600)
    """How long one attempt waits for the reply's headers."""
    retries: int = Field(2, ge=0, le=2)
    """After a failed connection, a time-out, 408, 429, 500, 502 to 504 or 529, and never once a
    stream has begun."""
    max_reply_bytes: int = Field(2**20, ge=1024, le=2**20)
    """The size of a reply, which can only be lowered. Embeddings may have 128 MiB."""
    max_output_tokens: int = Field(4096, ge=1, le=10**6)
    """The most that a call may ask for, and the default."""
    context_tokens: int | None = Field(None, ge=16)
    """A prompt that is estimated to be longer is refused. For Ollama the default is 4096."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The server's name for that limit. OpenAI's reasoning models need `max_completion_tokens`."""
    allow_params: Words = ()
    """Further top-level parameters that agents may send."""
    price: Price | None = None
    """Without it, cost is unknown."""

    @model_validator(mode="after")
    def _fits_its_transport(self) -> Self:
        for key in _NEEDS[self.transport]:
            if getattr(self, key) is None:
                raise Mistake(f"{self.name!r} has no {key}, which {self.transport} needs; add it")
        for key in _TAKES_NO[self.transport]:
            if key in self.model_fields_set:
                raise Mistake(f"the transport {self.transport} takes no {key}; remove it", key)
        for position, name in enumerate(self.allow_params):
            if name in GOVERNED:
                raise Mistake(f"the harness sets {name} itself", "allow_params", position)
        return self

    @model_validator(mode="after")
    def _plain_http_stays_inside(self) -> Self:
        url = urlsplit(self.url or "")
        host = url.hostname or ""
        is_sidecar = self.boundary == "local" and _is_inside(host)
        if url.scheme == "http" and not (is_loopback(host) or is_sidecar):
            exception = (
                "or a local target at a private name or address, such as http://ollama:11434"
            )
            raise Mistake(f"use HTTPS; HTTP is for loopback only, {exception}", "url")
        return self

    @model_validator(mode="after")
    def _credentials_are_there(self) -> Self:
        if self.key and self.auth:
            raise Mistake("key and auth both give credentials; keep one", "auth")
        is_https = (self.url or "").lower().startswith("https:")
        if self.tls and not is_https and not (self.auth and self.auth.oauth):
            raise Mistake(f"{self.name!r} has tls, but its url is not https", "tls")
        if self.key:
            self.key.read("key")
        if self.auth:
            self.auth.check("auth")
        if self.tls:
            self.tls.context("tls")
        return self

    @property
    def context(self) -> int | None:
        url = urlsplit(self.url or "")
        is_ollama = url.port == 11434 or (url.hostname or "").partition(".")[0] == "ollama"
        is_here = is_ollama and url.hostname != "ollama.com"
        return self.context_tokens or (OLLAMA_CONTEXT if is_here else None)

    @property
    def credentials(self) -> Auth:
        if self.key and self.transport == "anthropic":
            return Auth(api_key=ApiKey(env=self.key.env, file=self.key.file, header="x-api-key"))
        return Auth(bearer=self.key) if self.key else self.auth or Auth()


class ModelsFile(Section):
    system: str = ""
    """Text that stands first in every call. No agent can remove it."""
    allow_hosts: Words = ()
    """Every host but loopback that a target or its token issuer is on."""
    targets: tuple[TargetEntry, ...] = Field((), max_length=256)
    """The models."""

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [entry.name for entry in self.targets]
        for position, name in enumerate(names):
            if name in names[:position]:
                cause = f"two targets are named {name!r}; rename one"
                raise Mistake(cause, "targets", position, "name")
        return self

    @model_validator(mode="after")
    def _hosts_are_allowed(self) -> Self:
        for position, pattern in enumerate(self.allow_hosts):
            if not _HOST.fullmatch(pattern):
                wanted = "a host alone, such as api.example.org or *.example.org"
                raise Mistake(f"allow_hosts takes {wanted}", "allow_hosts", position)
        for position, entry in enumerate(self.targets):
            oauth = entry.auth.oauth if entry.auth else None
            for key, url in (("url", entry.url), ("auth", oauth.token_url if oauth else None)):
                if url and not self._allows(host := urlsplit(url).hostname or ""):
                    cause = f"the host {host} is not allowed; add it to allow_hosts"
                    raise Mistake(cause, "targets", position, key)
        return self

    def _allows(self, host: str) -> bool:
        return is_loopback(host) or any(
            host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
            for pattern in map(str.lower, self.allow_hosts)
        )
