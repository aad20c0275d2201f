"""Bounded concurrency: for the server, for each agent and for each principal."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from dd_harness.base.errors import Refused
from dd_harness.base.room import ROOM_WAIT_S, Room, Share
from dd_harness.domain.limits import Limits
from dd_harness.domain.request import Request


class _Gate:
    """A semaphore with a bounded queue, served in order."""

    def __init__(self, what: str, limit: int) -> None:
        self.what = what
        self.limit = limit
        self.inside = 0
        self.queue: deque[asyncio.Future[None]] = deque()

    async def enter(self, limits: Limits) -> None:
        if self.inside < self.limit and not self.queue:
            self.inside += 1
            return
        busy = f"{self.what} is at its limit of {self.limit} runs at once (max_concurrency)"
        if len(self.queue) >= limits.max_queue:
            raise Refused("overloaded", f"{busy}, and its queue is full (max_queue)")
        turn: asyncio.Future[None] = asyncio.Future()
        self.queue.append(turn)
        try:
            await asyncio.wait([turn], timeout=limits.queue_timeout_s)
        except asyncio.CancelledError:
            self.leave() if turn.done() else self.queue.remove(turn)
            raise
        if not turn.done():
            self.queue.remove(turn)
            waited = f"none ended within {limits.queue_timeout_s:g} s (queue_timeout_s)"
            raise Refused("overloaded", f"{busy}, and {waited}")

    def leave(self) -> None:
        self.inside -= 1
        while self.queue and self.inside < self.limit:
            self.inside += 1
            self.queue.popleft().set_result(None)


class Slot:
    """One run's place in each gate, and the room that its agent's reply takes."""

    def __init__(self, share: Share) -> None:
        self.share = share
        self.earlier: Share | None = None
        """The room that the earlier turns of its task take."""
        self._gates: list[_Gate] = []
        self._lent = 0

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Give the place up while waiting for children. Taking it back never waits."""
        self._lent += 1
        if self._lent == 1:
            for gate in self._gates:
                gate.leave()
        try:
            yield
        finally:
            self._lent -= 1
            if self._lent == 0:
                for gate in self._gates:
                    gate.inside += 1

    def _give_back(self) -> None:
        gates, self._gates = self._gates, []
        for gate in gates if self._lent == 0 else ():
            gate.leave()


class Slots:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._server = _Gate("the harness", limits.max_concurrency)
        self._agents: dict[str, _Gate] = {}
        self._owners: Counter[str] = Counter()
        self._replies = defaultdict[int, Room](lambda: Room(limits.max_bytes_in_flight))
        """By depth, since a parent may hold room while it waits for its child."""
        self._earlier = defaultdict[int, Room](lambda: Room(limits.max_bytes_in_flight))

    @property
    def queued(self) -> int:
        return sum(len(gate.queue) for gate in (self._server, *self._agents.values()))

    @contextmanager
    def slot(self, owner: str | None, depth: int, request: Request) -> Iterator[Slot]:
        """An empty slot, counted against its owner. A child run has none: its parent is counted."""
        if owner is not None:
            if self._owners[owner] >= (limit := self._limits.max_per_principal):
                detail = f"a principal may have {limit} runs at once (max_per_principal)"
                raise Refused("too-many-requests", detail)
            self._owners[owner] += 1
        slot = Slot(Share(self._replies[depth]))
        if request.task_id:
            slot.earlier = Share(self._earlier[depth], ROOM_WAIT_S)
        unsent = None  # an attempt that raises has nothing to send, and may be made again
        try:
            yield slot
            unsent = request.unsent
        finally:
            for share in filter(None, (slot.share, slot.earlier)):
                if unsent and share.holding:
                    unsent.keep(share)
                else:
                    share.close()
            if unsent:
                unsent.ready()
            slot._give_back()
            if owner is not None:
                self._owners[owner] -= 1
                if not self._owners[owner]:
                    del self._owners[owner]

    async def fill(self, slot: Slot, agent: str, limit: int) -> None:
        """The agent's gate comes first, so that those who wait for one agent hold nothing else."""
        own = self._agents.get(agent) or self._agents.setdefault(agent, _Gate(repr(agent), limit))
        own.limit = limit
        for gate in (own, self._server):
            await gate.enter(self._limits)
            slot._gates.append(gate)
