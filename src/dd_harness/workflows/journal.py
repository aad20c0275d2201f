"""What a workflow's run has seen and decided. Resuming and replaying both read it back.

Whatever comes from outside is written once, under a key. Every decision is a function of those
values, so going through the graph again reaches the same point and calls nobody on the way.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any, Protocol

from dd_harness.ledger.entries import Entry
from dd_harness.workflows.definition import Member, Step
from dd_harness.workflows.pools import Pull, Standing
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

KIND = "step"
BEGIN = "begin"
"""The key of a run's first value: the digest of its definition."""


class Waiting(Exception):
    """A call waits for a steward."""


class World(Protocol):
    """All that a workflow can ask or do."""

    async def write(self, key: str, value: Json) -> None: ...

    async def meet(self, step: Step, members: Sequence[Member]) -> None:
        """Fetch what `survey` needs, since that may not wait."""

    def survey(self, step: Step, member: Member, sent: Json) -> Json:
        """A member's `risk`, `most` (cost), and whether it is `ready`, `idempotent`, `acts`."""

    async def standings(self, step: Step) -> dict[str, Standing]: ...

    async def route(self, step: Step, goal: str) -> Json: ...

    async def ask(self, key: str, step: Step, member: Member, sent: Json) -> Json:
        """Make a call, and say what the journal keeps of it. Raises `Waiting`."""

    async def envelope(self, invocation_id: str) -> Json:
        """Of a call that was made."""

    async def verify(self, name: str, payload: Json, sent: Json) -> Json: ...

    async def learn(self, key: str, step: Step, pull: Pull, invocation_id: str | None) -> None: ...

    def tell(self, step: str, status: str) -> None: ...


class Journal:
    def __init__(
        self, world: World, entries: Iterable[Entry], digest: Callable[[Any], str] = content_hash
    ) -> None:
        self.world = world
        self.digest = digest
        """Hashes what was sent or answered, for the record."""
        self.values: dict[str, Json] = {}
        self.committed = Decimal(0)
        """Paid, or reserved for calls under way."""
        self.retries = 0
        self.differing: list[str] = []
        """The keys of decisions that came out otherwise than they were recorded."""
        self._held: dict[str, Decimal] = {}
        for entry in entries:
            if entry.kind == KIND and entry.body:
                self._keep(entry.body["key"], entry.body["value"])

    async def once(self, key: str, find: Callable[[], Awaitable[Json]]) -> Json:
        if key not in self.values:
            await self.decide(key, await find())
        return self.values[key]

    async def decide(self, key: str, value: Json) -> None:
        """The value counts at once, so that two steps cannot both take the last of a budget."""
        if key not in self.values:
            self._keep(key, value)
            await self.world.write(key, value)
        elif self.values[key] != value:
            self.differing.append(key)

    def _keep(self, key: str, value: Json) -> None:
        self.values[key] = value
        self.retries += bool(value.get("retry"))
        if (amount := value.get("paid", value.get("reserved"))) is not None:
            call = key.rpartition("/")[0]
            self.committed += Decimal(amount) - self._held.get(call, 0)
            self._held[call] = Decimal(amount)
