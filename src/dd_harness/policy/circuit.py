"""The denial circuit: a caller who is denied too often is stopped for a while.

Each principal and agent has a numbered series of entries, each a trip or a reset. So the check on
every call is one counter's look-up, and past decisions are read only after a denial.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from dd_harness.clock import now, stamp
from dd_harness.policy.options import DenialCircuit
from dd_harness.store.entries import Draft, Entry
from dd_harness.store.protocol import Conflict, Query, Store
from dd_sdk.documents import Json

DENIALS = frozenset(
    {"agent-not-permitted", "action-class-mismatch", "policy-denied"}
    | {"privacy-refused", "review-rejected"}
)
_NO_DECISION = frozenset({"input-not-accepted", "circuit-open", "budget-exceeded"})
_PAGE, _MAX_PAGES = 200, 50


def trips(options: DenialCircuit, denied: Sequence[bool]) -> bool:
    """`denied` says of each decision, the newest first, whether it was a denial."""
    in_a_row = len(denied) >= options.in_a_row and all(denied[: options.in_a_row])
    return in_a_row or sum(denied[: options.of_last]) >= options.denials


class Circuits:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def open_until(self, owner: str, agent: str) -> str | None:
        _, last = await self._last(owner, agent)
        until: str | None = last.facts["until"] if last else None
        return until if until and until > stamp() else None

    async def denied(self, options: DenialCircuit, run: Json, invocation_id: str) -> None:
        """Look at the decisions since the circuit last closed. `run` is the denied run's facts."""
        number, last = await self._last(run["owner"], run["agent"])
        since = last.facts["until"] if last else None
        query = Query(owner=run["owner"], agent=run["agent"], since=since)
        if trips(options, await self._decisions(query, max(options.in_a_row, options.of_last))):
            until = stamp(now() + timedelta(seconds=options.cool_down_s))
            with suppress(Conflict):  # another denial has just tripped it
                await self._write(run, number + 1, until, {"tripped_by": invocation_id})

    async def reset(self, run: Json, body: Json) -> None:
        """Close the circuit of a run's principal and agent. Earlier denials no longer count."""
        number, _ = await self._last(run["owner"], run["agent"])
        await self._write(run, number + 1, stamp(), body)

    async def _decisions(self, query: Query, wanted: int) -> list[bool]:
        denied, after = list[bool](), None
        for _ in range(_MAX_PAGES):
            rows = await self._store.runs(query, limit=_PAGE, after=after)
            denied += [row.problem in DENIALS for row in rows if row.problem not in _NO_DECISION]
            if len(rows) < _PAGE or len(denied) >= wanted:
                break
            after = rows[-1]
        return denied

    async def _last(self, owner: str, agent: str) -> tuple[int, Entry | None]:
        name = _name(owner, agent)
        number = await self._store.counter(name)
        return number, await self._store.holder(f"{name}:{number}") if number else None

    async def _write(self, run: Json, number: int, until: str, body: Json) -> None:
        name = _name(run["owner"], run["agent"])
        facts = {key: run[key] for key in ("tenant", "owner", "agent")}
        facts |= {"until": until, "keys": [f"{name}:{number}"], "counts": {name: 1}}
        await self._store.append(Draft("circuit", None, facts, body))


def _name(owner: str, agent: str) -> str:
    return f"circuit:{owner}:{agent}"
