"""A scenario, as its file says it: the scene, the steps, and what somebody expects of them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from dd_harness.base.config import Mistake, Section, explain
from dd_harness.domain.profile import Name, Sentence
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.structured import WHOLE, yaml_records
from dd_sdk.documents import Json

MAX_CALLS = 200
THIS_RUN = "$RUN"
"""Stands for the run's id in a scripted reply, since every replay has a new one."""


class ScriptedReply(Section):
    """One answer of an agent in this process."""

    reads: tuple[tuple[str, str], ...] = ()
    """Pairs of a snapshot ref and an id, read through the grant first."""
    say: str | None = None
    ask: str | None = None
    result: Json | None = None
    """A contract agent's `agent-result`."""
    output: Json | None = None
    """A whole task, as the ledger keeps it."""
    fail: Json | None = None
    """A failure, as the ledger keeps it."""
    hang: Literal[True] | None = None

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if len(self.model_fields_set - {"reads"}) != 1:
            raise Mistake("a reply is one of say, ask, result, output, fail and hang")
        return self


class HttpReply(Section):
    """One answer of an agent that is reached over HTTP."""

    status: int = Field(200, ge=200, le=599)
    headers: dict[str, str] = Field(default_factory=dict)
    chunks: tuple[str, ...] = ()
    """Texts, each streamed as a piece of one artifact."""
    repeat: int = Field(1, ge=1, le=100_000)
    """How often each text is repeated within its piece."""
    then: Literal["complete", "break"] = "complete"


class Actor(Section):
    replies: tuple[ScriptedReply, ...] = ()
    http: tuple[HttpReply, ...] = ()
    card: Json | None = None
    """Unset: that of a plain agent."""
    options: Json = Field(default_factory=dict)
    """Keys of `agents.yaml`."""

    @model_validator(mode="after")
    def _has_one_script(self) -> Self:
        if bool(self.replies) == bool(self.http):
            raise Mistake("give the agent either replies or http")
        return self


class Step(Section):
    call: Name | None = None
    text: str | None = None
    input: Json | None = None
    times: int = Field(1, ge=1, le=MAX_CALLS)
    same_task: bool = False
    stream: bool = False
    history_length: int | None = Field(None, ge=0)
    in_evaluation: bool = False
    meanwhile: Literal["cancel", "crash"] | None = None
    """Happens once the agent has the call."""
    do: Literal["withdraw-release", "damage-ledger"] | None = None

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if (self.call is None) == (self.do is None):
            raise Mistake("a step has either call or do")
        if self.call and (self.text is None) == (self.input is None):
            raise Mistake("a call has either text or input")
        return self


class Scenario(Section):
    v: Literal[1]
    current: Sentence
    wanted: Sentence
    """`same`, or what should happen instead."""
    known_bug: bool
    profile: Json = Field(default_factory=dict)
    sources: dict[Name, list[Json] | Json] = Field(default_factory=dict)
    agents: dict[Name, Actor]
    steps: tuple[Step, ...] = Field(min_length=1)
    expect: Annotated[Json, Field(min_length=1)]
    """Exact values by their path in the trace. No command changes them."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.known_bug and self.wanted in ("same", self.current):
            raise Mistake("a known bug needs a wanted behaviour that differs", "wanted")
        if sum(step.times for step in self.steps) > MAX_CALLS:
            raise Mistake(f"the steps are over the limit of {MAX_CALLS} calls", "steps")
        for step in self.steps:
            if step.call and step.call not in self.agents:
                raise Mistake(f"a step calls {step.call!r}, which is not among the agents")
        return self

    @classmethod
    def load(cls, path: Path) -> "Scenario":
        file = SavedFile(path, str(path))
        documents = [found.record for found in yaml_records(file, "id", WHOLE)]
        if len(documents) != 1:
            raise file.error(None, f"holds {len(documents)} documents", "give one scenario")
        try:
            return cls.model_validate(documents[0])
        except ValidationError as error:
            raise file.error(None, explain(error.errors()[0])[1]) from None


def rewritten(value: Any, change: Any) -> Any:
    """A JSON value with `change` applied to each of its strings."""
    if isinstance(value, dict):
        return {key: rewritten(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rewritten(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
