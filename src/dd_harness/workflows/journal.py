"""What a workflow's run has seen and decided. Resuming and replaying both read it back.

Whatever comes from outside is written once, under a key. Every decision is a function of those
values, so going through the graph again reaches the same point and calls nobody on the way.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any, Protocol, TypeVar, cast

from dd_harness.ledger.entries import Entry
from dd_harness.ledger.feature_kinds import (
    BEGIN,
    STEP,
    Begin,
    Findings,
    PaidReply,
    Shares,
    StepKey,
    StepReply,
    Survey,
    answer_key,
    plan_key,
)
from dd_harness.workflows.definition import Member, Step
from dd_harness.workflows.pools import Pull, Standing
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

V = TypeVar("V")


class Waiting(Exception):
    """A call waits for a steward."""


class World(Protocol):
    """All that a workflow can ask or do."""

    async def write(self, key: str, value: Json) -> None: ...

    async def read_cards(self, step: Step, members: Sequence[Member]) -> None:
        """Fetches what `survey` needs, since that must not await."""

    def survey(self, step: Step, member: Member, sent: Json) -> Survey: ...

    async def standings(self, step: Step) -> dict[str, Standing]: ...

    async def route(self, step: Step, goal: str) -> Shares: ...

    async def ask(self, key: str, step: Step, member: Member, sent: Json) -> StepReply:
        """Make a call, and say what the journal keeps of it. Raises `Waiting`."""

    async def envelope(self, invocation_id: str) -> Json:
        """The envelope of a call that was made."""

    async def verify(self, name: str, payload: Json, sent: Json) -> Findings: ...

    async def learn(self, key: str, step: Step, pull: Pull, invocation_id: str | None) -> None: ...

    def tell(self, step: str, status: str) -> None: ...


def began_with(entries: Iterable[Entry]) -> Begin | None:
    """The first value of a run's journal, which names its definition."""
    bodies = (entry.body for entry in STEP.among(entries) if entry.body)
    return next((cast(Begin, body["value"]) for body in bodies if body["key"] == BEGIN), None)


class Journal:
    def __init__(
        self, world: World, entries: Iterable[Entry], digest: Callable[[Any], str] = content_hash
    ) -> None:
        self.world = world
        self.digest = digest
        """Hashes what was sent or answered, for the record."""
        self.replies: list[PaidReply] = []
        """Those of the calls that have been answered, in order."""
        self.committed = Decimal(0)
        """Paid, or reserved for calls under way."""
        self.retries = 0
        self.differing: list[str] = []
        """The keys of decisions that came out otherwise than they were recorded."""
        self._values: dict[str, Json] = {}
        self._held: dict[str, Decimal] = {}
        for entry in STEP.among(entries):
            if entry.body:
                self._keep(entry.body["key"], entry.body["value"])

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def keys(self) -> set[str]:
        return set(self._values)

    def get(self, key: StepKey[V]) -> V | None:
        return cast("V | None", self._values.get(key))

    async def once(self, key: StepKey[V], find: Callable[[], Awaitable[V]]) -> V:
        """The recorded value or, the first time, what `find` returns."""
        if key not in self:
            await self.decide(key, await find())
        return cast(V, self._values[key])

    async def decide(self, key: StepKey[V], value: V) -> None:
        """The value counts at once, so that two steps cannot both take the last of a budget."""
        name, stored = str(key), cast(Json, value)
        if name not in self:
            self._keep(name, stored)
            await self.world.write(name, stored)
        elif self._values[name] != stored:
            self.differing.append(name)

    def _keep(self, key: str, value: Json) -> None:
        self._values[key] = value
        call = key.rpartition("/")[0]
        if key == plan_key(call) and (plan := self.get(plan_key(call))):
            self.retries += plan["retry"]
            self._hold(call, Decimal(plan["reserved"]))
        elif key == answer_key(call) and (reply := self.get(answer_key(call))):
            self.replies.append(reply)
            self._hold(call, Decimal(reply["paid"]))

    def _hold(self, call: str, amount: Decimal) -> None:
        self.committed += amount - self._held.get(call, 0)
        self._held[call] = amount
