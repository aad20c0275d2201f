"""The configuration that one run sees from its beginning to its end."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dd_harness.agents.cards import Card
from dd_harness.agents.events import Agent
from dd_harness.case import Failure
from dd_harness.models.targets import Targets
from dd_harness.policy.profile import Profile
from dd_harness.sources.library import Sources


@dataclass(frozen=True)
class Snapshot:
    profile: Profile
    agents: Mapping[str, Agent]
    sources: Sources
    models: Targets = field(default_factory=Targets)
    release: str | None = None
    """The id of the release that this is, if it is one."""

    def permitted(self) -> list[Agent]:
        return [agent for name, agent in self.agents.items() if name in self.profile.agents]

    def objection(self, agent: str, card: Card | Failure) -> Failure | None:
        """Why this configuration may not be used for a call, whatever its profile says."""
        return None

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
