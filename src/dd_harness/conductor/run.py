"""A run that is under way in this process."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dd_harness.base.errors import Refused
from dd_harness.base.trace import Trace
from dd_harness.checks.case import Case
from dd_harness.conductor.slots import Slot
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.answer import Output, Reply
from dd_harness.domain.events import Agent, Chunk, Status
from dd_harness.domain.failure import Failure
from dd_harness.domain.request import Request
from dd_harness.ledger.entries import Entry
from dd_harness.ledger.kinds import Earlier, Opening
from dd_harness.ledger.record import Record
from dd_sdk.documents import Json

MAX_WATCHERS = 64
"""Subscribers to one task."""

WITH_PARENT = Failure("run-cancelled", "its parent run ended", acted=True)


@dataclass
class Began:
    """A run's intent is on disk. `shown` is what it has released so far."""

    record: Record
    shown: Output


@dataclass
class Progress(Status):
    """The harness's own words on a run's course, which wait for no check."""


Update = Began | Status | Chunk | Record
"""What the owner of a task may be told. A `Record` has an envelope, or closes a paused task."""
Watcher = Callable[[Update], None]


@dataclass
class Place:
    """Where a run stands among tasks and conversations."""

    task_id: str
    context_id: str
    upstream: Json
    """The agent's own `contextId`, `taskId` and `referenceTaskIds`, where there are any yet."""
    turn: int = 1
    previous: str | None = None
    earlier: Earlier = field(default_factory=Earlier)
    lineage: tuple[str, ...] = ()
    """The agents that delegated the task, for a run that goes on without them."""
    keys: tuple[str, ...] = ()
    """What the run's first entry claims."""
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pause:
    """Why a workflow cannot go on yet."""

    statement: str
    steps: list[Record]


@dataclass(eq=False)
class Run:
    request: Request
    """As the agent may have it."""
    kept: Request
    """As the ledger may have it."""
    case: Case
    snapshot: Snapshot
    agent: Agent
    place: Place
    trace: Trace
    timeout_s: float
    deadline: float
    slot: Slot
    owner: str
    """The pseudonym of its principal."""
    parent: "Run | None" = None
    entries: list[Entry] = field(default_factory=list)
    shown: Output = field(default_factory=Output)
    shown_content: bool = False
    """Some of the agent's output has reached the caller, and the ledger says so."""
    children: dict[str, Json] = field(default_factory=dict)
    """The envelopes of the runs that the agent delegated, by id."""
    tool_calls: dict[str, str] = field(default_factory=dict)
    """The action class of each tool called so far, shared with the runs above and below."""
    tool_outputs: dict[str, Output] = field(default_factory=dict)
    """What its tool calls gave, by their ids, until the agent has been told."""
    parent_id: str | None = None
    """Also where the parent has ended, as it has for a tool call that was approved."""
    live_children: set["Run"] = field(default_factory=set)
    asked_digest: str | None = None
    """Of the request as it came, where the ledger keeps less."""
    asked: Request | None = None
    """That request, with the headers that its agent is sent, to be sealed if the run waits."""
    forwarded: list[str] | None = None
    """The names of those headers, for an agent that is ever sent any."""
    redactions: dict[str, Counter[str]] = field(default_factory=dict)
    opening: Opening | None = None
    """Once this attempt has written it."""
    held: Reply | None = None
    """An answer that waited for a steward. The agent is not asked again."""
    upstream_context: str | None = None
    """The agent's id for the conversation, as soon as it has given one."""
    takes_children: bool = True
    report: Callable[[], Json] | None = None
    """Gives a workflow's steps and receipts, for its envelope."""
    pause: Pause | None = None
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """A run's entries go in order."""
    watchers: list[Watcher] = field(default_factory=list)
    stopped: asyncio.Future[Failure] = field(default_factory=asyncio.Future)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def id(self) -> str:
        return self.case.invocation_id

    @property
    def durable(self) -> bool:
        return is_durable(self.agent)

    @property
    def outlasts_shutdown(self) -> bool:
        """It was interrupted, and is better left as a crash would leave it, to go on later."""
        cut_off = self.stopped.done() and self.stopped.result().slug == "run-interrupted"
        again = self.durable or (self.case.kind == "step" and self.agent.options.idempotent)
        return cut_off and again and bool(self.entries) and not self.case.principal.evaluation

    def began(self) -> Began:
        return Began(Record(self.entries), self.shown.copy())

    def stop(self, why: Failure) -> None:
        if not self.stopped.done():
            self.stopped.set_result(why)
            self._stop_children()

    async def end_children(self) -> None:
        """No delegated run outlives the call that made it."""
        self.takes_children = False
        self._stop_children()
        for child in list(self.live_children):
            await child.ended.wait()

    def keep_child(self, child_id: str, envelope: Json) -> None:
        if self.case.is_plain:  # it cites no envelope, so it need not hold every tool's result
            envelope = {key: value for key, value in envelope.items() if key != "payload"}
        self.children[child_id] = envelope

    def adopt(self, child: "Run") -> None:
        self.live_children.add(child)
        if self.stopped.done() or not (self.takes_children or child.case.kind == "guard"):
            child.stop(self._passed_on())

    def _stop_children(self) -> None:
        for child in self.live_children:
            child.stop(self._passed_on())

    def _passed_on(self) -> Failure:
        """An interrupted workflow will go on, and must then not find its steps cancelled."""
        why = self.stopped.result() if self.stopped.done() else WITH_PARENT
        return why if self.durable and why.slug == "run-interrupted" else WITH_PARENT


def is_durable(agent: Agent | None) -> bool:
    """It keeps its own account in the ledger, so calling it again repeats nothing: a workflow."""
    return getattr(agent, "durable", False)


class Live:
    """The runs under way, and who is watching which task."""

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.listeners: list[Callable[[str, Update], None]] = []
        """Told of every update, with its task's id. They must not block or raise."""
        self.readers: list[Callable[[Record], None]] = []
        """Likewise, but only of records."""
        self._watchers: dict[str, list[Watcher]] = {}

    def publish(self, task_id: str, update: Update, run: Run | None = None) -> None:
        for watcher in (*(run.watchers if run else ()), *self._watchers.get(task_id, ())):
            watcher(update)
        for listener in self.listeners:
            listener(task_id, update)
        if isinstance(update, Record):
            for reader in self.readers:
                reader(update)

    def announce_start(self, run: Run) -> None:
        if run.watchers or self.listeners or run.place.task_id in self._watchers:
            self.publish(run.place.task_id, run.began(), run)

    @contextmanager
    def watching(self, task_id: str, watcher: Watcher) -> Iterator[None]:
        watchers = self._watchers.setdefault(task_id, [])
        if len(watchers) >= MAX_WATCHERS:
            raise Refused("too-many-requests", f"the task has {MAX_WATCHERS} subscribers already")
        watchers.append(watcher)
        try:
            yield
        finally:
            watchers.remove(watcher)
            if not watchers:
                del self._watchers[task_id]
