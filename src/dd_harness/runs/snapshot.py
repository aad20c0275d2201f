"""The configuration that one run sees from its beginning to its end."""

from collections.abc import Mapping
from dataclasses import dataclass

from dd_harness.agents.events import Agent
from dd_harness.policy.profile import Profile
from dd_harness.sources.library import Sources


@dataclass(frozen=True)
class Snapshot:
    profile: Profile
    agents: Mapping[str, Agent]
    sources: Sources

    def permitted(self) -> list[Agent]:
        return [agent for name, agent in self.agents.items() if name in self.profile.agents]

    def warnings(self) -> list[str]:
        """What is allowed, but is more likely a slip."""
        warnings = self.profile.warnings()
        for name, terms in self.profile.agents.items():
            if name not in self.agents:
                warnings.append(f"the profile permits {name!r}, but no agent has that name")
            for ref in terms.sources or ():
                if self.sources.get(ref) is None:
                    warnings.append(f"the profile gives {name!r} the source {ref!r}, not pinned")
        return warnings
