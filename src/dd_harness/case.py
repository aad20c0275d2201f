"""The values that the pure steps judge. The ledger keeps them all, so a run can be judged again."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from dd_harness.agents.cards import Card
from dd_harness.identity.principal import Principal
from dd_harness.policy.profile import Guard, Profile, Terms
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


@dataclass(frozen=True)
class Failure:
    """Why a run ends without an answer. `detail` is the harness's own text, for the caller."""

    slug: str
    detail: str
    acted: bool = False
    """The agent may have acted."""
    found: Json | None = None
    """What the agent said, or where it is, for stewards only."""


@dataclass(frozen=True)
class Referral:
    """Why a run waits for a steward, and until when."""

    reason: str
    expires: datetime


@dataclass(frozen=True)
class Case:
    invocation_id: str
    at: datetime
    agent_id: str
    input: Json
    principal: Principal
    profile: Profile
    card: Card | Failure
    """The agent's card, or why there is none."""
    turn: int = 1
    said: tuple[Json, ...] = ()
    """The caller's own messages in this task, where it speaks to the agent as itself."""
    lineage: tuple[str, ...] = ()
    """The agents of the runs above this one, the topmost first."""
    is_guard: bool = False

    @property
    def terms(self) -> Terms:
        """Only for an agent that the profile permits. Naming it as a guard permits that use."""
        if self.is_guard and self.agent_id not in self.profile.agents:
            spec = self.card.spec if isinstance(self.card, Card) else None
            return Terms(action_class=spec.action_class if spec else "guard")
        return self.profile.agents[self.agent_id]

    def guards(self, stage: str) -> list[Guard]:
        """Nothing guards a guard."""
        return [] if self.is_guard else [g for g in self.terms.guards if g.on == stage]

    def may_read(self, scope: str | None) -> bool:
        """Whether the caller has the scope that a source requires."""
        return scope is None or scope in self.principal.scopes

    @property
    def input_ref(self) -> str:
        return f"input:{self.invocation_id}"

    @cached_property
    def input_hash(self) -> str:
        return content_hash(self.input)
