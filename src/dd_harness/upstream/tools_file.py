"""`tools.yaml`: the MCP servers, and how to reach them."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dd_harness.base.config import ConfigFile, FilePath, Mistake, Section
from dd_harness.base.urls import HttpUrl
from dd_harness.upstream.agents_file import AgentOptions
from dd_harness.upstream.credentials import Auth, Secret, Tls

SOURCES = "sources"
"""The name under which the harness itself offers the pinned sources."""

_NAMES_A_SECRET = re.compile(r"(.*_)?(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET)_?KEY)", re.I)


def _server_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError("a profile says server.tool, so use up to 64 of A-Z a-z 0-9 _ -")
    if name == SOURCES:
        raise ValueError("the pinned sources have that name, so choose another")
    return name


def _variable(given: Any, info: ValidationInfo) -> Secret | str:
    if isinstance(given, str | None):
        return given or ""
    return Secret.model_validate(given, context=info.context)


class ServerEntry(Section):
    name: Annotated[str, AfterValidator(_server_name)]
    """The first part of its tools' names. `sources` is taken."""
    url: HttpUrl | None = None
    """Its streamable HTTP endpoint."""
    auth: Auth = Auth()
    """With `url`: as for an agent."""
    tls: Tls | None = None
    """With `url`: as for an agent."""
    command: tuple[str, ...] | None = Field(None, min_length=1)
    """In place of `url`: a program that speaks MCP over stdio, and its arguments."""
    env: dict[str, Annotated[Secret | str, BeforeValidator(_variable)]] = Field(
        default_factory=dict
    )
    """With `command`: its variables, each as text or as a secret."""
    cwd: FilePath = Field(Path(), validate_default=True)
    """With `command`: where it runs. By default, beside this file."""
    boundary: Literal["local", "external"] = "local"
    """`external` applies `privacy.external` to the arguments."""
    timeout_s: float = Field(60, gt=0, le=86400)
    """The deadline of one call."""
    list_timeout_s: float = Field(30, gt=0, le=3600)
    """The time for starting or reaching the server and listing its tools."""
    refresh_s: float = Field(60, gt=0, le=86400)
    """The age at which its tools are listed again."""
    max_concurrency: int = Field(128, ge=1, le=100_000)
    """Calls of any one tool at a time."""
    max_reply_bytes: int = Field(16 * 2**20, ge=1024, le=2**28)
    """The size of one reply. A command that passes it by over 16 MiB is restarted."""

    @cached_property
    def options(self) -> AgentOptions:
        """How the conductor runs each of its tools."""
        shared = {"timeout_s", "max_concurrency", "boundary"}
        return AgentOptions(**self.model_dump(include=shared))

    @field_validator("command", mode="before")
    @classmethod
    def _command_is_a_list(cls, given: Any) -> Any:
        if isinstance(given, str):  # not quoted, since its arguments may hold a secret
            raise Mistake("no shell reads command, so give a list, such as [python, server.py]")
        return given

    @field_validator("env", mode="before")
    @classmethod
    def _secrets_are_named(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise Mistake("env should map the name of each variable to its value")
        for name, value in given.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", str(name)):
                raise Mistake("env takes the names of variables, such as LOG_LEVEL", name)
            if _NAMES_A_SECRET.fullmatch(name) and not isinstance(value, dict):
                remedy = "give {env: NAME} or {file: PATH}"
                raise Mistake(f"{name} looks like a secret written out; {remedy}", name)
        return given

    @model_validator(mode="after")
    def _one_way_to_reach_it(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise Mistake(f"{self.name!r} needs either url or command, and not both")
        way, others = ("url", ("env", "cwd")) if self.url else ("command", ("auth", "tls"))
        for key in self.model_fields_set.intersection(others):
            raise Mistake(f"{key} does nothing for a server that has a {way}; take it out", key)
        return self

    @model_validator(mode="after")
    def _credentials_are_there(self) -> Self:
        if self.tls and not str(self.url).lower().startswith("https:") and not self.auth.oauth:
            raise Mistake(f"{self.name!r} has tls, but its url is not https", "tls")
        self.auth.check("auth")
        if self.tls:
            self.tls.context("tls")
        for name, variable in self.env.items():
            if isinstance(variable, Secret):
                variable.read("env", name)
        return self


class ToolsFile(Section):
    servers: tuple[ServerEntry, ...] = ()
    """The MCP servers."""

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names: set[str] = set()
        for position, entry in enumerate(self.servers):
            if entry.name in names:
                cause = f"two servers are named {entry.name!r}; rename one"
                raise Mistake(cause, "servers", position, "name")
            names.add(entry.name)
        return self


def load_servers(path: Path) -> tuple[ServerEntry, ...]:
    return ConfigFile(path).read(ToolsFile).servers
