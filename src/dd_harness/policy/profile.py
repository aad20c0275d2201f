"""The profile: which agents may be called, and on what terms. What it does not name is denied."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dd_harness.config import ConfigFile, Section
from dd_harness.identity.principal import Principal
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

Role = Literal["auditor", "steward", "publisher", "admin"]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Seconds = Annotated[float, Field(gt=0, le=366 * 86400)]


class Guard(Section):
    """Another agent, which passes or objects to what goes in or comes out."""

    agent: Name
    on: Literal["input", "output"]
    mode: Literal["enforce", "observe"] = "enforce"
    timeout_s: float = Field(10, gt=0, le=3600)


class Terms(Section):
    """What the profile gives one agent. An action class alone is short for this."""

    action_class: Name
    sources: tuple[Name, ...] | None = None
    """The snapshot refs that the agent may rest on. Unset: every pinned source."""
    unresolved: Literal["fail", "warn"] = "fail"
    """What rule S3 does with a snapshot that is not pinned here."""
    identifiers: Literal["enforce", "observe", "off"] = "enforce"
    """What rule T1 does with a plain agent's invented identifier."""
    witnessed: bool = False
    """Only what the agent read through its grant counts as retrieved."""
    models: tuple[Name, ...] = ()
    """The model targets that its grant may call."""
    model_call: Literal["none", "optional", "hybrid", "required", "external_optional"] | None = None
    """The part that models play in its answers. Unset: it follows from `models`."""
    delegates: tuple[Name, ...] | None = None
    """The agents to which it may delegate. Unset: any that the profile permits."""
    guards: tuple[Guard, ...] = Field((), max_length=8)
    max_reads: int = Field(1000, ge=0, le=100_000)
    max_model_calls: int = Field(20, ge=0, le=10_000)
    max_children: int = Field(32, ge=0, le=10_000)


def _spelt_out(given: Any) -> Any:
    return {"action_class": given} if given is None or isinstance(given, str) else given


class Profile(Section):
    profile_id: Name
    version: Name
    agents: dict[Name, Annotated[Terms, BeforeValidator(_spelt_out)]] = Field(default_factory=dict)
    actions_requiring_approval: tuple[Name, ...] = ()
    roles: dict[Role, tuple[Name, ...]] = Field(default_factory=dict)
    review_expires_s: Seconds = 7 * 86400
    paused_expires_s: Seconds = 86400
    max_delegation_depth: int = Field(1, ge=0, le=16)
    max_turns: int = Field(50, ge=1, le=1000)

    @classmethod
    def load(cls, path: Path) -> "Profile":
        return ConfigFile(path).read(cls)

    @property
    def ref(self) -> str:
        return f"profile:{self.profile_id}@v{self.version}"

    @cached_property
    def document(self) -> Json:
        """What the profile says, without its defaults, comments or layout."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @cached_property
    def digest(self) -> str:
        return content_hash(self.document)

    def with_roles(self, principal: Principal) -> Principal:
        """The principal, with the roles that this profile gives it."""
        given = {role for role, holders in self.roles.items() if principal.id in holders}
        return replace(principal, roles=principal.roles | given) if given else principal

    def warnings(self) -> list[str]:
        """What is allowed, but is more likely a slip."""
        classes = {terms.action_class for terms in self.agents.values()}
        return [
            f"{action!r} requires approval, but no agent has that action class"
            for action in self.actions_requiring_approval
            if action not in classes
        ]
