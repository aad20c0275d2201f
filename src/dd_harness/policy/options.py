"""The parts of a profile by which a steward controls who may do what."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dd_harness.config import Mistake, Section
from dd_harness.identity.principal import Principal
from dd_harness.policy import expressions
from dd_sdk.hashing import content_hash

Name = Annotated[str, Field(min_length=1, max_length=256)]
Sentence = Annotated[str, Field(min_length=1, max_length=2000)]
Seconds = Annotated[float, Field(gt=0, le=366 * 86400)]
Moment = Annotated[datetime, AfterValidator(lambda t: t if t.tzinfo else t.replace(tzinfo=UTC))]
Stage = Literal["request", "result"]

_FACTS = ("principal", "agent", "action_class", "input", "parts", "now")
_PRINCIPAL = ("id", "kind", "assurance", "tenant", "roles", "scopes", "app")
FACTS = {"request": _FACTS, "result": (*_FACTS, "outcome", "payload", "evidence")}


class Window(Section):
    """Outside it the profile permits nothing. A date alone is its first instant in UTC."""

    since: Moment | None = None
    until: Moment | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.since and self.until and self.since >= self.until:
            raise Mistake("the window ends before it begins", "until")
        return self

    def holds(self, at: datetime) -> bool:
        return (self.since or at) <= at and (self.until is None or at < self.until)


class Ceiling(Section):
    """The most that an exception to a rule may be."""

    max_days: int = Field(ge=1, le=366)
    max_uses: int = Field(ge=1, le=1_000_000)


class Rule(Section):
    """The first rule whose condition holds decides. One that cannot be evaluated denies."""

    id: Name
    """Names the rule in envelopes and exceptions."""
    on: Stage = "request"
    """Before the agent is called, or before its result is released."""
    agents: tuple[Name, ...] | None = Field(None, min_length=1)
    """Unset: every agent."""
    when: str
    """CEL over principal, agent, action_class, input, parts and now; on a result also over
    outcome, payload and evidence."""
    then: Literal["allow", "deny", "refer"]
    """`refer` waits for a steward."""
    reason: Sentence
    """What the caller and the steward are told."""
    instead: Sentence | None = None
    """What a denied caller can do."""
    mode: Literal["enforce", "observe"] = "enforce"
    """`observe` records what the rule would have done, and does nothing."""
    exceptions: Ceiling | None = None
    """Unset: the rule admits no exception."""

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        try:
            expressions.check(self.when, FACTS[self.on])
        except ValueError as error:
            raise Mistake(f"the condition of {self.id!r} is wrong: {error}", "when") from None
        if unknown := expressions.fields(self.when, "principal") - set(_PRINCIPAL):
            cause = f"a principal has no {min(unknown)!r}; it has {', '.join(_PRINCIPAL)}"
            raise Mistake(f"the condition of {self.id!r} is wrong: {cause}", "when")
        if self.exceptions and self.then == "allow":
            raise Mistake("a rule that allows needs no exceptions", "exceptions")
        return self

    def covers(self, stage: Stage, agent: str) -> bool:
        return self.on == stage and (self.agents is None or agent in self.agents)

    @cached_property
    def digest(self) -> str:
        """An exception is to a rule as it was worded, and lapses when the rule changes."""
        return content_hash(self.model_dump(mode="json", include={"id", "on", "when", "then"}))


class Budget(Section):
    per: Literal["principal", "agent", "tenant"]
    """Each of these has a budget of this size to itself."""
    window: Literal["minute", "hour", "day", "month"]
    """Of the calendar, in UTC."""
    agents: tuple[Name, ...] | None = Field(None, min_length=1)
    """Counts only runs of these agents, and runs below them. Unset: every run."""
    calls: int | None = Field(None, ge=0, le=10**15)
    """Runs that are let through to their agent."""
    tokens: int | None = Field(None, ge=0, le=10**15)
    """Of models called through grants, in and out."""
    money: dict[
        Annotated[str, Field(pattern=r"^[A-Z]{3}$")],
        Annotated[Decimal, Field(ge=0, le=10**9, decimal_places=9)],
    ] = Field(default_factory=dict)
    """An amount for each currency, such as `EUR: 20`. Currencies are never added together."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.calls is None and self.tokens is None and not self.money:
            raise Mistake("the budget limits nothing; give calls, tokens or money")
        return self


class DenialCircuit(Section):
    """Stops one principal's calls to one agent after too many denials."""

    enabled: bool | None = None
    """Unset: only for callers who can be told apart. `true`: for the configured principal too."""
    in_a_row: int = Field(3, ge=1, le=200)
    """This many denials in a row open it."""
    denials: int = Field(10, ge=1, le=200)
    """So do this many among the last `of_last` decisions."""
    of_last: int = Field(50, ge=1, le=200)
    cool_down_s: Seconds = 900
    """How long it stays open, unless a steward resets it."""

    @model_validator(mode="after")
    def _can_trip(self) -> Self:
        if self.denials > self.of_last:
            cause = f"there cannot be {self.denials} denials in the last {self.of_last} decisions"
            raise Mistake(f"{cause}; lower denials", "of_last")
        return self

    def counts(self, caller: Principal, shared: Principal | None = None) -> bool:
        """`shared` is the configured principal: all who do not sign in, so one could stop all."""
        if self.enabled is None:
            is_shared = shared is not None and caller.key == shared.key
            return caller.assurance == "authenticated" or not is_shared
        return self.enabled


class Assessor(Section):
    """An agent that may settle referrals in a steward's place."""

    agent: Name
    action_classes: tuple[Name, ...] = Field(min_length=1)
    timeout_s: float = Field(30, gt=0, le=3600)
