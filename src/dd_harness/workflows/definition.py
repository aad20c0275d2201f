"""A workflow's file, with the JSON Schemas written in it. docs/workflows.md has each key."""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dd_harness.base.config import Mistake, Place, Section
from dd_harness.domain.card import Schema
from dd_harness.domain.profile import Name, Sentence
from dd_harness.upstream.agents_file import AgentName
from dd_harness.workflows.pools import Weights
from dd_harness.workflows.routing import THRESHOLD
from dd_sdk.documents import DocumentError, Json, parse
from dd_sdk.hashing import content_hash

MAX_STEPS = 500
MAX_MEMBERS = 32

Money = Annotated[Decimal, Field(ge=0, le=10**9, decimal_places=9)]
Share = Annotated[float, Field(ge=0, le=1)]

_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "contains", "propertyNames", "not", "if", "then", "else"}
_SCHEMAS |= {"allOf", "anyOf", "oneOf", "additionalProperties", "additionalItems"}
_SCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}
_INSTANCES = {"const", "enum", "default", "examples"}
_NOT_TEXT = ("min", "max", "exclusive", "multipleOf", "uniqueItems", "deprecated", "readOnly")


def typed(schema: Any) -> Any:
    """Give each scalar the type that its keyword calls for."""
    if isinstance(schema, list):
        return [typed(inner) for inner in schema]
    if not isinstance(schema, dict):
        return _literal(schema)
    result = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            result[key] = {name: typed(inner) for name, inner in value.items()}
        elif key in _SCHEMAS:
            result[key] = typed(value)
        elif key.startswith(_NOT_TEXT) or (key in _INSTANCES and schema.get("type") != "string"):
            result[key] = _literal(value)
        elif key == "type":
            result[key] = (
                [t or "null" for t in value] if isinstance(value, list) else value or "null"
            )
    return result


def _literal(value: Any) -> Any:
    if isinstance(value, list):
        return [_literal(inner) for inner in value]
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    with suppress(DocumentError):
        if isinstance(value, str) and isinstance(parsed := parse(value), int | float):
            return parsed
    return value


def _compiles(given: Any) -> Any:
    schema = typed(given)
    try:
        if not isinstance(schema, dict | bool):
            raise ValueError("it is not a mapping")
        Schema(schema)
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise Mistake(f"this is not a JSON Schema ({cause})") from None
    return schema


JsonSchema = Annotated[Any, AfterValidator(_compiles)]


def _step_id(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ValueError("an id stands in expressions, so use up to 64 of A-Z a-z 0-9 _")
    return name


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


StepIds = Annotated[tuple[str, ...], BeforeValidator(_listed)]


def _one_of(section: Section, what: str, *keys: str) -> None:
    given = [key for key in keys if getattr(section, key) is not None]
    if len(given) != 1:
        has = " and ".join(given) or "none"
        raise Mistake(f"{what} takes one of {', '.join(keys)}; this has {has}", *given[1:2])


class Member(Section):
    """Whom a step may ask. An agent's name alone is short for this."""

    agent: Name | None = None
    model: Name | None = None
    weight: Decimal = Field(Decimal(1), gt=0, le=10**6, decimal_places=6)
    """Of its vote."""

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        _one_of(self, "a member", "agent", "model")
        return self

    @property
    def name(self) -> str:
        return self.agent or f"model:{self.model}"


def _members(given: Any) -> Any:
    spelt_out = isinstance(given, list | tuple)
    return [{"agent": m} if isinstance(m, str) else m for m in given] if spelt_out else given


def _distinct(members: tuple[Member, ...]) -> tuple[Member, ...]:
    names = [member.name for member in members]
    for position, name in enumerate(names):
        if name in names[:position]:
            raise Mistake(f"{name!r} is listed twice", position)
    return members


Members = Annotated[
    tuple[Member, ...],
    BeforeValidator(_members),
    AfterValidator(_distinct),
    Field(min_length=1, max_length=MAX_MEMBERS),
]


class Pool(Section):
    members: Members
    weights: Weights = Weights()


class Consensus(Section):
    members: Members
    choice: str
    """A voter's choice or, for a Borda count, its ranking."""
    method: Literal["majority", "borda"] = "majority"
    quorum: int | None = Field(None, ge=1)
    """Valid ballots. Unset: more than half of the members."""
    undecided: Literal["abstain", "refer"] = "abstain"

    @model_validator(mode="after")
    def _quorum_can_be_met(self) -> Self:
        if (self.quorum or 0) > len(self.members):
            raise Mistake(f"{len(self.members)} members cannot meet this quorum", "quorum")
        return self


class Route(Section):
    goal: str
    among: tuple[Name, ...] = Field(min_length=1, max_length=100)
    threshold: Share = THRESHOLD


class Verifier(Section):
    json_schema: JsonSchema = None
    holds: str | None = None
    judge: Name | None = None
    python: Name | None = None
    finding: Sentence | None = None
    """What is handed back where `holds` is false."""

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        _one_of(self, "a verifier", "json_schema", "holds", "judge", "python")
        return self

    @property
    def kind(self) -> str:
        return next((k for k in ("holds", "judge", "python") if getattr(self, k)), "json_schema")

    @cached_property
    def compiled(self) -> Schema:
        return Schema(self.json_schema)


class Limits(Section):
    risk: Share | None = None
    cost: Money | None = None


class StepLimits(Limits):
    confidence: Share | None = None


class Step(Section):
    id: Annotated[str, AfterValidator(_step_id)]
    agent: Name | None = None
    model: Name | None = None
    pool: Pool | None = None
    consensus: Consensus | None = None
    route: Route | None = None
    needs: StepIds = ()
    after: StepIds = ()
    """Like `needs`, but these may have been skipped."""
    when: str | None = None
    each: str | None = None
    input: Any = "input"
    optional: bool = False
    side_effect: bool = False
    gates: StepLimits = StepLimits()
    confidence: str | None = None
    verify: tuple[Verifier, ...] = Field((), max_length=16)
    tries: int = Field(1, ge=1, le=10)
    reserve: Money | None = None
    """The most that an agent's own model calls cost in one try."""
    max_tokens: int = Field(1024, ge=1, le=10**6)

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        _one_of(self, f"the step {self.id!r}", "agent", "model", "pool", "consensus", "route")
        if self.side_effect and (self.tries > 1 or self.consensus):
            cause = f"{self.id!r} has a side effect, so it is asked once, of one agent"
            raise Mistake(cause, "side_effect")
        for position, verifier in enumerate(self.verify):
            if verifier.judge in [member.name for member in self.members]:
                cause = f"{verifier.judge!r} would judge its own answer; name another agent"
                raise Mistake(cause, "verify", position, "judge")
        return self

    @cached_property
    def members(self) -> tuple[Member, ...]:
        if group := self.pool or self.consensus:
            return group.members
        if self.route:
            return tuple(Member(agent=name) for name in self.route.among)
        return (Member(agent=self.agent, model=self.model),)

    @property
    def waits_for(self) -> tuple[str, ...]:
        return *self.needs, *self.after

    def called(self) -> Iterator[tuple[Place, Member]]:
        """Everyone that the step may call, each with its place in the step."""
        group = ("pool" if self.pool else "consensus", "members")
        for position, member in enumerate(self.members):
            if self.agent or self.model:
                yield ("agent" if self.agent else "model",), member
            else:
                yield (*(("route", "among") if self.route else group), position), member
        for position, verifier in enumerate(self.verify):
            if verifier.judge:
                yield ("verify", position, "judge"), Member(agent=verifier.judge)


def _classes(given: Any) -> Any:
    """A class's name alone is short for any object of that class."""
    return {given: {"type": "object"}} if isinstance(given, str) else given


Classes = Annotated[dict[Name, JsonSchema], BeforeValidator(_classes), Field(min_length=1)]


class Definition(Section):
    name: AgentName
    version: Name = "1"
    description: Sentence | None = None
    action_class: Name = "advise"
    examples: tuple[Sentence, ...] = Field((), max_length=200)
    accepts: Classes
    emits: Classes = Field(default={"Result": {"type": "object"}}, max_length=1)
    steps: tuple[Step, ...] = Field(min_length=1, max_length=MAX_STEPS)
    output: Any
    gates: Limits = Limits()
    currency: str = Field("EUR", pattern=r"^[A-Z]{3}$")
    prices: dict[Name, Money] = Field(default_factory=dict)
    """What one call to an agent costs, beside its model calls through the harness."""
    retries: int = Field(3, ge=0, le=1000)
    max_parallel: int = Field(16, ge=1, le=256)
    max_concurrency: int = Field(128, ge=1, le=100_000)
    timeout_s: float | None = Field(None, gt=0, le=86400)
    """Its default is not stated here, where changing it would change stored digests."""

    @cached_property
    def document(self) -> Json:
        return self.model_dump(mode="json", exclude_defaults=True)

    @cached_property
    def digest(self) -> str:
        return content_hash(self.document)
