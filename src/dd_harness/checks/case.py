"""A call as the checks see it. The ledger keeps all of it, so a run can be judged again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from dd_harness.base.cached import cached_property
from dd_harness.domain.card import Card, Spec
from dd_harness.domain.failure import Failure
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Guard, Profile, Rule, Terms
from dd_harness.domain.request import Kind
from dd_harness.sources.library import Sources
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


@dataclass(frozen=True)
class Standing:
    """What the ledger and the privacy gate said of a call when it began."""

    circuit_open_until: str | None = None
    approved: tuple[str, ...] = ()
    """The stages that a decision lets pass."""
    exceptions: Mapping[str, str] = field(default_factory=dict)
    """The id of an exception, by the id of its rule."""
    refusal: Failure | None = None
    may_wait: bool = False
    """A step of a workflow: it may wait for a steward although it has a parent."""
    tool_calls: Mapping[str, str] = field(default_factory=dict)
    """The action class of each tool that the run above has called so far."""
    unapproved: str | None = None
    """Only in stored evaluations: why the profile in force would have referred the call."""
    unperformed: str | None = None
    """In an evaluation: why the call is not really made, even if it is admitted."""

    def stored(self) -> Json:
        fields = {**vars(self), "refusal": vars(self.refusal) if self.refusal else None}
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def restored(cls, stored: Json) -> "Standing":
        refusal = Failure(**stored["refusal"]) if "refusal" in stored else None
        return replace(cls(**stored), approved=tuple(stored.get("approved", ())), refusal=refusal)


@dataclass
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
    parts: Sequence[Json] = field(default=(), kw_only=True)
    """The data and files of this message, which are not in `input`."""
    lineage: tuple[str, ...] = ()
    """The agents of the runs above this one, the topmost first."""
    kind: Kind = "call"
    tool_of: str | None = None
    """Of a tool call: the agent that makes it."""
    sources: Sources = field(default_factory=Sources)
    """The pinned sources that this run may rest on."""
    answers_outward: bool = False
    """Its answer goes to an external agent that delegated."""
    standing: Standing = Standing()
    earlier_artifacts: Sequence[Json] = ()
    """Those that the task had before this turn."""
    is_workflow: bool = False
    """Its statement is then the harness's own account of the steps."""
    keyed_input_hash: str | None = None
    """Stands for the input's hash where the ledger keeps less than the input."""
    follows: bool = False
    """The agent went on after `auth-required`. It is sent nothing, so no request needs approval."""

    def __post_init__(self) -> None:
        self.spec: Spec | None = self.card.spec if isinstance(self.card, Card) else None
        """The agent's contract. `None` for a plain agent, and where there is no card."""

    @property
    def is_plain(self) -> bool:
        return isinstance(self.card, Card) and self.card.spec is None

    @property
    def rules_on_results(self) -> bool:
        """Whether the profile has anything to say of this run's result."""
        if self.kind == "guard":
            return False
        terms = self.terms
        refers = terms.review_results or terms.review_referrals or terms.claims == "refer"
        return refers or any(self.result_rules())

    def result_rules(self) -> tuple[Rule, ...]:
        return self.profile.rules_for("result", self.agent_id)

    @cached_property
    def terms(self) -> Terms:
        """Only for an agent that the profile permits. Naming it as a guard permits that use."""
        if self.kind == "guard" and self.agent_id not in self.profile.agents:
            spec = self.spec
            return Terms(action_class=spec.action_class if spec else "guard")
        terms = self.profile.terms_of(self.agent_id, self.tool_of)
        assert terms, "a call that is not permitted stops before its terms are read"
        return terms

    def guards(self, stage: str) -> list[Guard]:
        """The guards of one stage. A guard's own run has none."""
        if self.kind == "guard" or not self.terms.guards:
            return []
        return [guard for guard in self.terms.guards if guard.on == stage]

    def may_read(self, scope: str | None) -> bool:
        """Whether the caller has the scope that a source requires."""
        return scope is None or scope in self.principal.scopes

    @property
    def input_ref(self) -> str:
        return f"input:{self.invocation_id}"

    @cached_property
    def input_hash(self) -> str:
        return self.keyed_input_hash or content_hash(self.input)
