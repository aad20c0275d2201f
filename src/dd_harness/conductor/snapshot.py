"""The configuration that one run sees from its beginning to its end."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from dd_harness.checks.case import Case
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent, AgentFailed
from dd_harness.domain.failure import Failure
from dd_harness.domain.profile import Profile
from dd_harness.domain.request import Kind
from dd_harness.ledger.manifests import InForce
from dd_harness.sources.library import Sources
from dd_harness.upstream.models import Targets
from dd_harness.upstream.tools import ToolServers
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


@dataclass(frozen=True)
class Snapshot:
    profile: Profile
    agents: Mapping[str, Agent]
    sources: Sources
    models: Targets = field(default_factory=Targets)
    tools: ToolServers = field(default_factory=ToolServers)
    release: str | None = None
    """The id of the release that this is, if it is one."""
    release_hash: str | None = None
    card_digests: Mapping[str, str] = field(default_factory=dict)
    """The cards that the release froze, by agent."""
    written: Json = field(default_factory=dict)
    """If it was loaded from the files: `manifests.written` of them, as they were then."""
    require_release: bool = False
    own: tuple[Agent, ...] = ()
    """The agents that the embedding program gave. They outlast every reload and release."""
    in_force: InForce = field(default_factory=InForce)
    """Shared by a conductor's snapshots, one after another."""
    restraint: Callable[[Case], Case] | None = None
    """In an evaluation: gives each call its standing, such as why it must not really be made."""

    def permitted(self) -> list[Agent]:
        return [agent for name, agent in self.agents.items() if name in self.profile.agents]

    def callee(self, name: str, tool_of: str | None) -> Agent | None:
        """An agent or, for the agent `tool_of`, a tool. No caller can ask for a tool itself."""
        return self.tools.agent(name) if tool_of else self.agents.get(name)

    def key_holder(self, key: str) -> Agent | None:
        return self._by_key.get(hashlib.sha256(key.encode()).digest())

    @cached_property
    def _by_key(self) -> dict[bytes, Agent]:
        """By hash, so that the time of a look-up says nothing of a key."""
        keys = ((agent.options.key_value, agent) for agent in self.agents.values())
        return {hashlib.sha256(key.encode()).digest(): agent for key, agent in keys if key}

    async def offered_tools(self, agent: str, server: str) -> list[Json]:
        """The definitions of a server's tools that an agent may call. Raises `AgentFailed`."""
        terms = self.profile.agents.get(agent)
        own = {name for name in terms.tools if name.startswith(f"{server}.")} if terms else set()
        offered = []
        for name, definition in (await self.tools.definitions(server) if own else {}).items():
            tool = self.tools.agent(whole) if (whole := f"{server}.{name}") in own else None
            if tool and not self.objection(whole, await _card(tool), "tool"):
                offered.append(definition)
        return offered

    def objection(self, agent: str, card: Card | Failure, kind: Kind = "call") -> Failure | None:
        """Why this configuration may not be used for a call, whatever its profile says.

        A tool's definition steers the model, so any release holds it to the one that it froze.
        """
        if not (self.require_release or (self.release and kind == "tool")):
            return None
        if self.release is None:
            detail = "this deployment runs only a published release, and none is published"
            return Failure("release-required", detail)
        if isinstance(card, Card) and card.digest != self.card_digests.get(agent):
            what = "definition" if kind == "tool" else "card"
            detail = f"the {what} of {agent!r} is not the one that release {self.release} froze"
            return Failure("release-mismatch", detail)
        return None

    async def cards(self) -> dict[str, Card | Failure]:
        """The card, as it is now, of each agent and tool that the profile can have called."""
        profile = self.profile
        named = {guard.agent for terms in profile.agents.values() for guard in terms.guards}
        named |= {*profile.agents, *([profile.assessor.agent] if profile.assessor else [])}
        asked = {
            name: agent
            for name, agent in self.agents.items()
            if name in named and not getattr(agent.options, "disabled", False)
        }
        asked |= {name: tool for name in sorted(profile.tools) if (tool := self.tools.agent(name))}
        return dict(zip(asked, await asyncio.gather(*map(_card, asked.values())), strict=True))

    async def digest(self) -> str:
        """A release's hash; for files, a hash of what they configure and of the agents' cards."""
        if self.release_hash:
            return self.release_hash
        agents = {
            name: [
                agent and agent.options.model_dump(mode="json", exclude_defaults=True),
                card.digest if isinstance(card, Card) else None,
            ]
            for name, card in (await self.cards()).items()
            for agent in [self.agents.get(name)]
        }
        parts = self.profile.digest, agents, self.sources.digest, self.models.describe()
        return content_hash([*parts, self.tools.describe()] if self.tools.names else parts)

    async def close(self, keeping: "Snapshot | None" = None) -> None:
        """Close what this snapshot does not share with the one that follows it."""
        for name, agent in self.agents.items():
            if keeping is None or keeping.agents.get(name) is not agent:
                await agent.close()
        if keeping is None or keeping.models is not self.models:
            await self.models.close()
        if keeping is None or keeping.tools is not self.tools:
            await self.tools.close()

    def warnings(self) -> list[str]:
        """What is allowed, but is more likely a slip."""
        warnings = self.profile.warnings()
        if self.require_release and self.release is None:
            warnings.append("a release is required and none is published, so every call fails")
        for name, terms in self.profile.agents.items():
            if name not in self.agents:
                warnings.append(f"the profile permits {name!r}, but no agent has that name")
            for guard in terms.guards:
                if guard.agent not in self.agents:
                    warnings.append(f"{name!r} has the guard {guard.agent!r}, which is no agent")
            for model in terms.models:
                if model not in self.models:
                    warnings.append(
                        f"the profile gives {name!r} {model!r}, which is no model target"
                    )
            for ref in terms.sources or ():
                if self.sources.get(ref) is None:
                    warnings.append(f"the profile gives {name!r} the source {ref!r}, not pinned")
        return warnings


async def _card(agent: Agent) -> Card | Failure:
    try:
        return await agent.card()
    except AgentFailed as failed:
        return failed.failure
