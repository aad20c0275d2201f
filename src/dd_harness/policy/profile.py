"""The profile: which agents may be called, and on what terms. What it does not name is denied."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dd_harness.config import ConfigFile, Mistake, Section
from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.policy.options import Assessor, Budget, DenialCircuit, Name, Rule, Seconds, Window
from dd_harness.privacy.rules import Privacy
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

Role = Literal["auditor", "steward", "publisher", "admin"]
MAX_GUARDS = 8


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
    guards: tuple[Guard, ...] = Field((), max_length=MAX_GUARDS)
    review_results: bool = False
    """Hold every result for a steward."""
    review_referrals: bool = False
    """Hold a result for a steward where the agent itself refers the matter."""
    risk: float | None = Field(None, ge=0, le=1)
    """For workflows' gates and pools. Unset: 0.5 if its action class needs approval, else 0."""
    max_reads: int = Field(1000, ge=0, le=100_000)
    max_model_calls: int = Field(20, ge=0, le=10_000)
    max_children: int = Field(32, ge=0, le=10_000)


def _spelt_out(given: Any) -> Any:
    return {"action_class": given} if given is None or isinstance(given, str) else given


class Profile(Section):
    profile_id: Name
    version: Name
    """With `profile_id`, names the profile in every envelope."""
    agents: dict[Name, Annotated[Terms, BeforeValidator(_spelt_out)]] = Field(default_factory=dict)
    """The agents that may be called, each with its action class or its terms."""
    actions_requiring_approval: tuple[Name, ...] = ()
    """Calls of these action classes wait for a steward, whatever a rule allows."""
    roles: dict[Role, tuple[Name, ...]] = Field(default_factory=dict)
    """The ids of the principals that hold each role."""
    apps: tuple[Name, ...] = ()
    """Principals that may name an end user in `dd.on_behalf_of`."""
    effective: Window = Window()
    rules: tuple[Rule, ...] = Field((), max_length=500)
    """In order. Where none holds, a call to a listed agent goes on."""
    budgets: tuple[Budget, ...] = Field((), max_length=50)
    """A call must fit in every one."""
    denial_circuit: DenialCircuit = DenialCircuit()
    privacy: Privacy = Privacy()
    assessor: Assessor | None = None
    review_expires_s: Seconds = 7 * 86400
    """How long a referral waits for a steward."""
    approval_expires_s: Seconds = 3600
    """How long an approval can be acted on."""
    paused_expires_s: Seconds = 86400
    """How long a task waits for its caller's next turn."""
    max_delegation_depth: int = Field(1, ge=0, le=16)
    """How many runs may stand above a delegated one."""
    max_turns: int = Field(50, ge=1, le=1000)
    """In one task."""

    @model_validator(mode="after")
    def _rule_ids_differ(self) -> Self:
        ids = [rule.id for rule in self.rules]
        for position, name in enumerate(ids):
            if name in ids[:position]:
                raise Mistake(
                    f"two rules have the id {name!r}; rename one", "rules", position, "id"
                )
        return self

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
        """The principal, with the roles that this profile gives it in place of an earlier one's."""
        given = {role for role, holders in self.roles.items() if principal.id in holders}
        if principal.via or principal.remote or not (given or principal.conferred):
            return principal
        own = principal.roles - principal.conferred
        return replace(principal, roles=own | given, conferred=frozenset(given - own))

    def end_user(self, app: Principal, named: object) -> Principal:
        """The user whom an app names: an id, or `{"id": …, "name": …}`. They have no roles."""
        signed_in = app.via or app
        if signed_in.id not in self.apps:
            raise Refused("forbidden", f"{self.ref} does not let this caller act for others")
        given = named if isinstance(named, dict) else {"id": named}
        user, name = given.get("id"), given.get("name") or given.get("id")
        if (
            not (isinstance(user, str) and isinstance(name, str) and user.strip())
            or max(len(user), len(name)) > 256
        ):
            raise Refused("invalid-params", "dd.on_behalf_of must be an id of 1 to 256 characters")
        if app.via and app.id != user:
            raise Refused("invalid-params", "the header and the message name different users")
        return Principal(user, name, tenant=app.tenant, scopes=app.scopes, via=signed_in)

    def warnings(self) -> list[str]:
        """What is allowed, but is more likely a slip."""
        classes = {terms.action_class for terms in self.agents.values()}
        parts: list[Rule | Budget] = [*self.rules, *self.budgets]
        named = {name for part in parts for name in part.agents or ()}
        return [
            f"a rule or budget names {name!r}, which the profile does not permit"
            for name in sorted(named - self.agents.keys())
        ] + [
            f"{action!r} requires approval, but no agent has that action class"
            for action in self.actions_requiring_approval
            if action not in classes
        ]
