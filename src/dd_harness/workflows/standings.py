"""Pools' statistics. They are read from the ledger, so every restart finds the same."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict, replace
from weakref import WeakKeyDictionary

from dd_harness.store.entries import Draft, Entry
from dd_harness.store.protocol import Conflict, Reader, Store
from dd_harness.workflows import pools
from dd_harness.workflows.pools import Pull, Standing, Weights
from dd_sdk.documents import Json

KIND = "pull"
FEEDBACK = "feedback-step"


class _Recent:
    """The newest tries of each pool with their runs, and the runs with a verified correction."""

    def __init__(self) -> None:
        self.pulls: dict[str, deque[tuple[Pull, list[str]]]] = {}
        self.corrections: dict[str, str] = {}
        self._cursors = {KIND: 0, FEEDBACK: 0}
        self._reading = asyncio.Lock()

    async def catch_up(self, store: Reader) -> None:
        async with self._reading:
            async for entry in self._new(store, KIND):
                kept = self.pulls.setdefault(entry.facts["pool"], deque(maxlen=pools.MAX_WINDOW))
                if entry.body:
                    kept.append((Pull(**entry.body["pull"]), entry.body["runs"]))
            async for entry in self._new(store, FEEDBACK):
                if entry.facts["action"] == "verify":
                    self.corrections[entry.facts["id"]] = entry.facts["about"]
                elif entry.facts["action"] == "retire":
                    self.corrections.pop(entry.facts["id"], None)

    async def _new(self, store: Reader, kind: str) -> AsyncIterator[Entry]:
        while batch := await store.scan(kind, after=self._cursors[kind]):
            self._cursors[kind] = batch[-1][0]
            for _, entry in batch:
                yield entry


_RECENT: WeakKeyDictionary[Reader, _Recent] = WeakKeyDictionary()
"""By store, so that a reload of the workflows reads nothing again."""


class Standings:
    """Of one pool, for one tenant."""

    def __init__(self, store: Store, tenant: str, workflow: str, step: str) -> None:
        self._store = store
        self._pool = store.keys.pseudonym("pool", tenant, workflow, step)

    async def read(self, weights: Weights) -> dict[str, Standing]:
        """A verified correction of a try's run, or of its workflow's, takes its quality away."""
        recent = _RECENT.setdefault(self._store, _Recent())
        await recent.catch_up(self._store)
        corrected = set(recent.corrections.values())
        pulls = (
            pull if corrected.isdisjoint(runs) else replace(pull, quality=0)
            for pull, runs in recent.pulls.get(self._pool, ())
        )
        return pools.standings(pulls, weights)

    async def add(self, once: str, pull: Pull, about: Json) -> None:
        facts = {"pool": self._pool, "keys": [f"{KIND}:{once}"]}
        with suppress(Conflict):  # an attempt that was cut off had written it
            await self._store.append(Draft(KIND, None, facts, {"pull": asdict(pull), **about}))
