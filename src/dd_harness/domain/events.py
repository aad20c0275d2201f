"""The one way in which the conductor knows an agent: something that yields events.

Messages, parts and artifacts are A2A 1.0 JSON throughout, so values cross the harness unchanged.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from dd_harness.base.room import Share
from dd_harness.domain.card import Card
from dd_harness.domain.failure import Failure
from dd_sdk.documents import Json
from dd_sdk.grant import Grant

PAUSED = frozenset({"input-required", "auth-required"})
TERMINAL = frozenset({"completed", "failed", "rejected", "canceled"})
SETTLED = PAUSED | TERMINAL
STATES = SETTLED | {"submitted", "working"}


@dataclass
class Status:
    state: str
    message: Json | None = None
    metadata: Json | None = None
    task_id: str | None = None
    context_id: str | None = None
    timestamp: str | None = field(default=None, compare=False)
    """As the agent gave it. It shows that a polled agent is still at work."""
    anew: bool = field(default=False, compare=False)
    """Its message is a further piece, even if it equals the one before, id and all."""


@dataclass
class Chunk:
    artifact: Json
    append: bool = False
    last: bool = False
    metadata: Json | None = None


@dataclass
class Result:
    """The whole task as it now stands."""

    status: Status
    artifacts: tuple[Json, ...] = ()
    history: tuple[Json, ...] = ()
    bare: bool = False
    """The agent answered with a message and made no task."""


Event = Status | Chunk | Result


@dataclass
class Call:
    """What goes to an agent. Ids in the message are the agent's own."""

    message: Json
    deadline: float
    """On the event loop's clock."""
    traceparent: str
    options: Json = field(default_factory=dict)
    """The caller's `acceptedOutputModes`, request `metadata` and `extensions`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """All of the caller's headers; an agent passes on only those that it is allowed."""
    repeatable: bool = False
    """Sending it twice does no harm."""
    background: bool = False
    """The caller does not wait for the answer, so the agent need not either."""
    follows: bool = False
    """Send nothing, and follow the task that the message names."""
    delegated: Callable[[], bool] = lambda: False
    """Whether the agent has begun a child run, and so has acted whatever it answers."""
    stopped: asyncio.Future[Failure] = field(default_factory=asyncio.Future)
    """Done once nobody waits for the answer: the run was cancelled, or its deadline came."""
    grant: Grant | None = None
    """For an agent in this process, which has no need of HTTP to reach its grant."""
    caller: tuple[str, ...] = ()
    """Tells callers apart, for the circuit breaker. It is not sent."""
    tracestate: str | None = None
    """The harness's own entry, which holds the run's handle."""
    secrets: set[str] = field(default_factory=set)
    """What the agent is given and must not repeat. Whoever sends it one adds it here."""
    share: Share | None = None
    """The room that the reply takes as it is read."""


class AgentFailed(Exception):
    def __init__(self, slug: str, detail: str, *, acted: bool = False, found: Json | None = None):
        super().__init__(detail)
        self.failure = Failure(slug, detail, acted, found)


class Options(Protocol):
    """How the deployment runs an agent."""

    @property
    def timeout_s(self) -> float: ...
    @property
    def patience_s(self) -> float: ...
    @property
    def idempotent(self) -> bool: ...
    @property
    def max_concurrency(self) -> int: ...
    @property
    def grant(self) -> bool: ...
    @property
    def key_value(self) -> str | None: ...
    @property
    def traced(self) -> bool: ...
    @property
    def pseudonym(self) -> bool: ...
    @property
    def boundary(self) -> str: ...

    def model_dump(self, *, mode: str, exclude_defaults: bool) -> Json: ...


@runtime_checkable
class Agent(Protocol):
    name: str

    @property
    def options(self) -> Options: ...

    async def card(self) -> Card:
        """Raises `AgentFailed` where the agent cannot be called."""

    def call(self, call: Call) -> AsyncGenerator[Event, None]:
        """Yield events until the task is settled. Raises `AgentFailed`."""

    async def cancel(self, task_id: str) -> None:
        """Ask the agent to stop one of its tasks. Raises `AgentFailed`."""

    async def close(self) -> None: ...
