"""`agents.yaml`: which agents there are, and how each is run."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from dd_harness.config import ConfigFile, Mistake, Section
from dd_harness.urls import HttpUrl

AgentName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")]


class AgentOptions(Section):
    timeout_s: float = Field(60, gt=0, le=86400)
    idempotent: bool = False
    """A call that may or may not have reached the agent can be sent again."""
    max_concurrency: int = Field(128, ge=1, le=100_000)
    grant: bool = False
    """Give a plain agent a grant. A contract agent always has one."""
    pseudonym: bool = False
    """Tell the agent a stable pseudonym of the caller."""


class AgentEntry(AgentOptions):
    name: AgentName
    url: HttpUrl
    """The agent's base URL, or its card's whole URL."""
    max_reply_bytes: int = Field(16 * 2**20, ge=1024, le=2**28)
    allow_origins: tuple[HttpUrl, ...] = ()
    """Other origins on which the agent's card may place its endpoint."""


class AgentsFile(Section):
    agents: tuple[AgentEntry, ...] = ()

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [entry.name for entry in self.agents]
        for position, name in enumerate(names):
            if name in names[:position]:
                cause = f"two agents are named {name!r}; rename one"
                raise Mistake(cause, "agents", position, "name")
        return self


def load_agents(path: Path) -> tuple[AgentEntry, ...]:
    return ConfigFile(path).read(AgentsFile).agents
