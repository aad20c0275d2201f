"""Chooses among interchangeable members by UCB1, with statistics read from the ledger."""

import asyncio
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from weakref import WeakKeyDictionary

from pydantic import Field

from dd_harness.base.config import Section
from dd_harness.ledger.feature_kinds import FEEDBACK_STEP, PULL, PullBody, pull_key
from dd_harness.ledger.store import Conflict, Reader, Store

MAX_WINDOW = 2000


class Weights(Section):
    quality: float = Field(1, gt=0, le=1000)
    latency: float = Field(0.1, ge=0, le=1000)
    tokens: float = Field(0.2, ge=0, le=1000)
    risk: float = Field(0.2, ge=0, le=1000)
    bonus: float = Field(0.2, ge=0, le=1000)
    """Of UCB1's confidence bonus. 1 is the textbook's."""
    full_latency_s: float = Field(30, gt=0)
    full_tokens: int = Field(4000, ge=1)
    full_cost: float | None = Field(None, gt=0)
    """If set, money is weighed in place of tokens."""
    window: int = Field(300, ge=10, le=MAX_WINDOW)


@dataclass(frozen=True)
class Pull:
    """One try by one member. What the harness could not measure is `None`."""

    member: str
    quality: float
    latency_s: float | None = None
    tokens: int | None = None
    cost: float | None = None
    risk: float = 0


Standing = Sequence[float]
"""A member's number of tries in the window, and their mean reward."""


def quality(verified: bool, confidence: float | None) -> float:
    """What an agent says of itself can only lower what the verifiers found."""
    return min(float(verified), 1.0 if confidence is None else confidence)


def reward(pull: Pull, weights: Weights) -> float:
    """The utility, scaled to [0, 1]. What was not measured costs in full."""
    used = (
        (pull.cost, weights.full_cost) if weights.full_cost else (pull.tokens, weights.full_tokens)
    )
    utility = (
        weights.quality * pull.quality
        - weights.latency * _share(pull.latency_s, weights.full_latency_s)
        - weights.tokens * _share(*used)
        - weights.risk * pull.risk
    )
    worst = weights.latency + weights.tokens + weights.risk
    return min(max((utility + worst) / (weights.quality + worst), 0), 1)


def standings(pulls: Iterable[Pull], weights: Weights) -> dict[str, Standing]:
    """`pulls` come oldest first."""
    rewards: dict[str, list[float]] = {}
    for pull in list(pulls)[-weights.window :]:
        rewards.setdefault(pull.member, []).append(reward(pull, weights))
    return {name: [len(got), round(sum(got) / len(got), 6)] for name, got in rewards.items()}


def choose(members: Sequence[str], known: Mapping[str, Standing], weights: Weights) -> str:
    """An untried member comes first. Of equals, the one that is listed first."""
    total = sum(tries for tries, _ in known.values())

    def bound(name: str) -> float:
        if name not in known:
            return math.inf
        tries, mean = known[name]
        return round(mean + weights.bonus * math.sqrt(2 * math.log(total) / tries), 9)

    return max(members, key=bound)


def _share(used: float | None, full: float) -> float:
    return 1 if used is None else min(used / full, 1)


class _Recent:
    """The newest tries of each pool with their runs, and the runs with a verified correction."""

    def __init__(self) -> None:
        self.pulls: dict[str, deque[tuple[Pull, list[str]]]] = {}
        self.corrections: dict[str, str] = {}
        self._pulls_read = self._steps_read = 0
        self._reading = asyncio.Lock()

    async def catch_up(self, store: Reader) -> None:
        async with self._reading:
            async for cursor, entry in PULL.scan(store, self._pulls_read):
                self._pulls_read = cursor
                kept = self.pulls.setdefault(entry.facts["pool"], deque(maxlen=MAX_WINDOW))
                if entry.body:
                    kept.append((Pull(**entry.body["pull"]), entry.body["runs"]))
            async for cursor, step in FEEDBACK_STEP.scan(store, self._steps_read):
                self._steps_read = cursor
                if step.facts["action"] == "verify":
                    self.corrections[step.facts["id"]] = step.facts["about"]
                elif step.facts["action"] == "retire":
                    self.corrections.pop(step.facts["id"], None)


_RECENT: WeakKeyDictionary[Reader, _Recent] = WeakKeyDictionary()
"""By store, so that a reload of the workflows reads nothing again."""


class Standings:
    """Reads and records the tries of one pool, for one tenant."""

    def __init__(self, store: Store, tenant: str, workflow: str, step: str) -> None:
        self._store = store
        self._workflow = workflow
        self._step = step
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
        return standings(pulls, weights)

    async def add(self, once: str, pull: Pull, runs: list[str]) -> None:
        body = PullBody(pull=asdict(pull), workflow=self._workflow, step=self._step, runs=runs)
        draft = PULL.draft({"pool": self._pool, "keys": [pull_key(once)]}, body)
        with suppress(Conflict):  # an attempt that was cut off had written it
            await self._store.append(draft)
