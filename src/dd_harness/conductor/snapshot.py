"""The configuration that one run sees from its beginning to its end."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dd_harness.checks.case import Case
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent, AgentFailed
from dd_harness.domain.failure import Failure
from dd_harness.domain.profile import Profile
from dd_harness.ledger.manifests import InForce
from dd_harness.sources.library import Sources
from dd_harness.upstream.models import Targets
from dd_sdk.hashing import content_hash


@dataclass(frozen=True)
class Snapshot:
    profile: Profile
    agents: Mapping[str, Agent]
    sources: Sources
    models: Targets = field(default_factory=Targets)
    release: str | None = None
    """The id of the release that this is, if it is one."""
    release_hash: str | None = None
    card_digests: Mapping[str, str] = field(default_factory=dict)
    """The cards that the release froze, by agent."""
    require_release: bool = False
    own: tuple[Agent, ...] = ()
    """The agents that the embedding program gave. They outlast every reload and release."""
    in_force: InForce = field(default_factory=InForce)
    """Shared by a conductor's snapshots, one after another."""
    restraint: Callable[[Case], str | None] | None = None
    """In an evaluation: says why a call that this profile admits must not really be made."""

    def permitted(self) -> list[Agent]:
        return [agent for name, agent in self.agents.items() if name in self.profile.agents]

    def objection(self, agent: str, card: Card | Failure) -> Failure | None:
        """Why this configuration may not be used for a call, whatever its profile says."""
        if not self.require_release:
            return None
        if self.release is None:
            detail = "this deployment runs only a published release, and none is published"
            return Failure("release-required", detail)
        if isinstance(card, Card) and card.digest != self.card_digests.get(agent):
            detail = f"the card of {agent!r} is not the one that release {self.release} froze"
            return Failure("release-mismatch", detail)
        return None

    async def cards(self) -> dict[str, Card | Failure]:
        """The card, as it is now, of each agent that the profile can have called."""
        profile = self.profile
        named = {guard.agent for terms in profile.agents.values() for guard in terms.guards}
        named |= {*profile.agents, *([profile.assessor.agent] if profile.assessor else [])}
        names = [
            name
            for name, agent in self.agents.items()
            if name in named and not getattr(agent.options, "disabled", False)
        ]
        found = await asyncio.gather(*(_card(self.agents[name]) for name in names))
        return dict(zip(names, found, strict=True))

    async def digest(self) -> str:
        """A release's hash; for files, a hash of what they configure and of the agents' cards."""
        if self.release_hash:
            return self.release_hash
        agents = {
            name: [
                self.agents[name].options.model_dump(mode="json", exclude_defaults=True),
                card.digest if isinstance(card, Card) else None,
            ]
            for name, card in (await self.cards()).items()
        }
        parts = self.profile.digest, agents, self.sources.digest, self.models.describe()
        return content_hash(parts)

    async def close(self, keeping: "Snapshot | None" = None) -> None:
        """Close what this snapshot does not share with the one that follows it."""
        for name, agent in self.agents.items():
            if keeping is None or keeping.agents.get(name) is not agent:
                await agent.close()
        if keeping is None or keeping.models is not self.models:
            await self.models.close()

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
