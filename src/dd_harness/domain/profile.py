"""The profile: which agents may be called, and on what terms. What it does not name is denied."""

from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from dd_harness.base.config import ConfigFile, Mistake, Section, Words
from dd_harness.base.errors import Refused
from dd_harness.domain import expressions
from dd_harness.domain.principal import Principal
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

Action = Literal["allow", "redact", "refuse"]
ACTIONS: tuple[Action, ...] = get_args(Action)
"""From the most lenient to the strictest."""
KINDS = ("email", "phone", "card", "iban", "api_key")
BINARY = "binary"
MAX_REGIONS = 8


def _regions(given: tuple[str, ...]) -> tuple[str, ...]:
    from phonenumbers import SUPPORTED_REGIONS

    for region in given:
        if region.upper() not in SUPPORTED_REGIONS:
            raise ValueError(f"{region!r} is no region; give a two-letter code, such as GB")
    return tuple(region.upper() for region in given)


class Policy(Section):
    """An action for each kind. One action alone stands for all five."""

    email: Action = "allow"
    """Email addresses."""
    phone: Action = "allow"
    """Phone numbers."""
    card: Action = "allow"
    """Payment card numbers."""
    iban: Action = "allow"
    """IBANs."""
    api_key: Action = "allow"
    """Keys, tokens and passwords."""
    binary: Action | None = None
    """Files that are not text. By default, the strictest action of the other kinds."""
    phone_regions: Annotated[Words, Field(max_length=MAX_REGIONS), AfterValidator(_regions)] = ()
    """Further regions whose national numbers are found without a label, such as `[ES, NO]`."""

    @model_validator(mode="before")
    @classmethod
    def _spelt_out(cls, given: Any) -> Any:
        if isinstance(given, dict | Policy):
            return given
        if given not in ACTIONS:
            kinds = ", ".join(KINDS)
            raise ValueError(f"give allow, redact or refuse, or one of them for each of {kinds}")
        return dict.fromkeys(KINDS, given)

    @cached_property
    def actions(self) -> dict[str, Action]:
        """Each kind that is not allowed, with what is done to it."""
        actions: dict[str, Action] = {kind: getattr(self, kind) for kind in KINDS}
        actions[BINARY] = self.binary or max(actions.values(), key=ACTIONS.index)
        return {kind: action for kind, action in actions.items() if action != "allow"}

    def __bool__(self) -> bool:
        return bool(self.actions)


class Privacy(Section):
    external: Policy = Policy()
    """For what goes to an agent, model or tool server with `boundary: external`. One action, or one
    for each kind."""
    stored: Policy = Policy()
    """Likewise, for what is stored and released. It holds back streams."""


Name = Annotated[str, Field(min_length=1, max_length=256)]
Sentence = Annotated[str, Field(min_length=1, max_length=2000)]
Seconds = Annotated[float, Field(gt=0, le=366 * 86400)]
Moment = Annotated[datetime, AfterValidator(lambda t: t if t.tzinfo else t.replace(tzinfo=UTC))]
Stage = Literal["request", "result"]

_FACTS = ("principal", "agent", "action_class", "input", "parts", "now", "parent", "tool_calls")
_PRINCIPAL = ("id", "kind", "assurance", "tenant", "roles", "scopes", "app")
_OF_A_RESULT = ("outcome", "payload", "evidence", "claims", "claims_check")
FACTS = {"request": _FACTS, "result": (*_FACTS, *_OF_A_RESULT)}


class Window(Section):
    """Outside it the profile permits nothing. A date alone is its first instant in UTC."""

    since: Moment | None = None
    """The first moment. A date alone is midnight UTC."""
    until: Moment | None = None
    """The first moment that is no longer included."""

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
    """Days for which an exception lasts."""
    max_uses: int = Field(ge=1, le=1_000_000)
    """Runs that an exception covers."""


class Rule(Section):
    """The first rule whose condition holds decides. One that cannot be evaluated denies."""

    id: Name
    """Its name."""
    on: Stage = "request"
    """Whether it judges the request or the result. An enforced rule on results holds back
    streams."""
    agents: tuple[Name, ...] | None = Field(None, min_length=1)
    """The agents that it covers, and tools as `server.tool`. By default, all."""
    when: str
    """A CEL condition."""
    then: Literal["allow", "deny", "refer"]
    """What follows if the condition holds."""
    reason: Sentence
    """What the caller and the steward are told."""
    instead: Sentence | None = None
    """What a denied caller can do."""
    mode: Literal["enforce", "observe"] = "enforce"
    """`observe` only records what it would have done."""
    exceptions: Ceiling | None = None
    """The most that an exception to it may allow. Without this, it has none."""

    @model_validator(mode="after")
    def _compiles(self, read: ValidationInfo) -> Self:
        try:
            expressions.check(self.when, FACTS[self.on])
        except ValueError as error:
            # Only a file has a context. A stored profile must open, and this rule of it denies.
            if read.context or not isinstance(error, expressions.TooDeep):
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
    """The period, by the calendar in UTC."""
    agents: tuple[Name, ...] | None = Field(None, min_length=1)
    """Count only the runs of these agents or tools, and the runs below them. By default, all."""
    calls: int | None = Field(None, ge=0, le=10**15)
    """Runs that are admitted, tool calls among them. Guards take none."""
    tokens: int | None = Field(None, ge=0, le=10**15)
    """Tokens of model calls through the harness."""
    money: dict[
        Annotated[str, Field(pattern=r"^[A-Z]{3}$")],
        Annotated[Decimal, Field(ge=0, le=10**9, decimal_places=9)],
    ] = Field(default_factory=dict)
    """Their cost, with a limit for each currency."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.calls is None and self.tokens is None and not self.money:
            raise Mistake("the budget limits nothing; give calls, tokens or money")
        return self


class DenialCircuit(Section):
    """Stops one principal's calls to one agent after too many denials."""

    enabled: bool | None = None
    """Unset, it counts only callers who can be told apart."""
    in_a_row: int = Field(3, ge=1, le=200)
    """It opens after this many denials in a row."""
    denials: int = Field(10, ge=1, le=200)
    """It also opens after this many denials among the last `of_last` decisions."""
    of_last: int = Field(50, ge=1, le=200)
    """See `denials`."""
    cool_down_s: Seconds = 900
    """How long it stays open."""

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
    """An agent whose own action class needs no approval."""
    action_classes: tuple[Name, ...] = Field(min_length=1)
    """The classes whose reviews it may settle."""
    timeout_s: float = Field(30, gt=0, le=3600)
    """How long it has to answer."""


Role = Literal["auditor", "steward", "publisher", "admin"]
MAX_GUARDS = 8


GuardStage = Literal["input", "output"]


class Guard(Section):
    """Another agent, which passes or objects to what goes in or comes out."""

    agent: Name
    """An agent of `agents.yaml`. Naming it here permits this use alone."""
    on: GuardStage
    """What it judges."""
    mode: Literal["enforce", "observe"] = "enforce"
    """`observe` only records what it says."""
    timeout_s: float = Field(10, gt=0, le=3600)
    """How long it has to answer."""


def _tool_name(name: str) -> str:
    if not all(name.partition(".")):
        raise ValueError("a tool is named as server.tool, such as library.search")
    return name


ToolName = Annotated[Name, AfterValidator(_tool_name)]


class Terms(Section):
    """What the profile gives one agent. An action class alone is short for this."""

    action_class: Name
    """Your word for what the agent does. A contract agent's card must declare the same."""
    sources: tuple[Name, ...] | None = None
    """The snapshot refs that it may read and cite. By default, all."""
    unresolved: Literal["fail", "warn"] = "fail"
    """`warn` releases an answer that cites a source which is not pinned (rule S3)."""
    identifiers: Literal["enforce", "observe", "off"] = "enforce"
    """What follows from an identifier that no pinned source has (rule T1)."""
    claims: Literal["mark", "refer", "withhold", "off"] = "mark"
    """What follows from an unsupported sentence."""
    witnessed: bool = False
    """Only what it read through the harness counts as retrieved."""
    models: tuple[Name, ...] = ()
    """The model targets that it may call."""
    tools: dict[ToolName, Name] = Field(default_factory=dict)
    """The tools that it may call, as `server.tool: action class`. Any other is hidden and
    refused."""
    model_call: Literal["none", "optional", "hybrid", "required", "external_optional"] | None = None
    """Whether it may or must call a model."""
    delegates: tuple[Name, ...] | None = None
    """The agents to which it may delegate. By default, any that is permitted."""
    guards: tuple[Guard, ...] = Field((), max_length=MAX_GUARDS)
    """Agents that judge its input or output."""
    review_results: bool = False
    """Each of its results waits for a steward."""
    review_referrals: bool = False
    """Its results with the status `referred` wait for a steward."""
    risk: float | None = Field(None, ge=0, le=1)
    """For workflows' gates. By default 0.5 if it needs approval, and otherwise 0."""
    max_reads: int = Field(1000, ge=0, le=100_000)
    """Reads of pinned sources in one run."""
    max_model_calls: int = Field(20, ge=0, le=10_000)
    """Model requests in one run, refused ones included."""
    max_tool_calls: int = Field(100, ge=0, le=10_000)
    """Tool calls in one run."""
    max_children: int = Field(32, ge=0, le=10_000)
    """Delegated runs in one run."""


def _spelt_out(given: Any) -> Any:
    return {"action_class": given} if given is None or isinstance(given, str) else given


@lru_cache(maxsize=256)
def _terms_of_tool(action_class: str) -> Terms:
    """A tool's result is evidence, so it is not checked against any."""
    return Terms(action_class=action_class, sources=(), identifiers="off", claims="off")


class Profile(Section):
    profile_id: Name
    """Its name, which each envelope gives."""
    version: Name
    """Its version, which each envelope gives."""
    agents: dict[Name, Annotated[Terms, BeforeValidator(_spelt_out)]] = Field(default_factory=dict)
    """Each permitted agent, with its action class or its terms. Any other is refused."""
    actions_requiring_approval: tuple[Name, ...] = ()
    """The action classes whose calls wait for a steward."""
    roles: dict[Role, tuple[Name, ...]] = Field(default_factory=dict)
    """The ids of the principals who hold each role."""
    apps: tuple[Name, ...] = ()
    """The principals that may name their end users."""
    effective: Window = Window()
    """The period outside which every call is denied."""
    rules: tuple[Rule, ...] = Field((), max_length=500)
    """The first rule whose condition holds decides."""
    budgets: tuple[Budget, ...] = Field((), max_length=50)
    """A call must fit in every budget."""
    denial_circuit: DenialCircuit = DenialCircuit()
    """Stops a caller whom one agent's rules deny too often."""
    privacy: Privacy = Privacy()
    """What happens to personal data and secrets."""
    assessor: Assessor | None = None
    """An agent that may settle some reviews."""
    review_expires_s: Seconds = 7 * 86400
    """How long a review waits for a steward."""
    approval_expires_s: Seconds = 3600
    """How soon an approved run must begin."""
    paused_expires_s: Seconds = 86400
    """How long a task waits for its caller's answer."""
    max_delegation_depth: int = Field(1, ge=0, le=16)
    """Levels of child runs."""
    max_turns: int = Field(50, ge=1, le=1000)
    """Turns in one task."""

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

    @cached_property
    def tools(self) -> frozenset[str]:
        """Those that any agent may call."""
        return frozenset(name for terms in self.agents.values() for name in terms.tools)

    def terms_of(self, name: str, tool_of: str | None = None) -> Terms | None:
        """Of an agent, or of a tool that an agent calls. `None` if it is not permitted."""
        if tool_of is None:
            return self.agents.get(name)
        action = self.agents[tool_of].tools.get(name) if tool_of in self.agents else None
        return _terms_of_tool(action) if action else None

    def rules_for(self, stage: Stage, agent: str) -> tuple[Rule, ...]:
        """Those that cover the agent, in order. The rules of other agents cost it nothing."""
        if (rules := self._covering.get((stage, agent))) is None:
            rules = tuple(rule for rule in self.rules if rule.covers(stage, agent))
            if agent in self.agents or agent in self.tools:  # a caller can ask for any name
                self._covering[stage, agent] = rules
        return rules

    @cached_property
    def has_exceptions(self) -> bool:
        """Whether any rule allows them."""
        return any(rule.exceptions for rule in self.rules)

    @cached_property
    def _covering(self) -> dict[tuple[Stage, str], tuple[Rule, ...]]:
        return {}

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
        classes |= {action for terms in self.agents.values() for action in terms.tools.values()}
        parts: list[Rule | Budget] = [*self.rules, *self.budgets]
        named = {name for part in parts for name in part.agents or ()}
        return [
            f"a rule or budget names {name!r}, which the profile does not permit"
            for name in sorted(named - self.agents.keys() - self.tools)
        ] + [
            f"{action!r} requires approval, but no agent has that action class"
            for action in self.actions_requiring_approval
            if action not in classes
        ]
