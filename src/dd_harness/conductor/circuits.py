"""The denial circuit: stops a caller who is denied too often, until it expires or is reset.

Each principal and agent has a numbered series of entries, each a trip or a reset. So the check on
every call is one counter's look-up, and past decisions are read only after a denial.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from pydantic import BaseModel, Field

from dd_harness.base.clock import now, stamp
from dd_harness.base.errors import Refused
from dd_harness.checks.second_person import OWN_WORK, second_person
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import DenialCircuit
from dd_harness.ledger import listing
from dd_harness.ledger.entries import Draft, Entry
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Conflict, Query, Store
from dd_harness.ledger.view import owner_of, tenant_of, view
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json

DENIALS = frozenset(
    {"agent-not-permitted", "action-class-mismatch", "policy-denied"}
    | {"privacy-refused", "review-rejected"}
)
_NO_DECISION = frozenset({"input-not-accepted", "circuit-open", "budget-exceeded"})
_PAGE, _MAX_PAGES = 200, 50
MAX_LISTED = 1000


class Circuit(BaseModel):
    id: str = Field(description="A run of that principal and agent; in a list, the last denial.")
    agent_id: str
    acting_for: ActingFor | None
    open_until: str | None


class OpenCircuits(BaseModel):
    items: list[Circuit] = Field(description=f"The {MAX_LISTED} that opened last, newest first.")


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


async def open_circuits(store: Store, overseer: Principal) -> Json:
    tenant, moment, cursor = tenant_of(store.keys, overseer), stamp(), 0
    tripped: dict[tuple[str, str], tuple[str, str]] = {}
    while batch := await store.scan("circuit", after=cursor):
        cursor = batch[-1][0]
        for facts, body in ((entry.facts, entry.body or {}) for _, entry in batch):
            tripped.pop(which := (facts["owner"], facts["agent"]), None)
            if facts["tenant"] == tenant and facts["until"] > moment and "tripped_by" in body:
                tripped[which] = body["tripped_by"], facts["until"]
    newest = [*reversed(tripped.values())][:MAX_LISTED]
    return {"items": [await _described(store, overseer, run, until) for run, until in newest]}


async def reset_circuit(store: Store, steward: Principal, invocation_id: str, reason: str) -> Json:
    """Any run of a principal and an agent names their circuit, so a refused one will do."""
    record = await Record.load(store, invocation_id) if invocation_id.isascii() else None
    if not record or not view(store, record, steward):
        raise Refused("not-found", "there is no circuit with this id")
    if record.belongs_to(owner_of(store.keys, steward)):  # this holds of an erased run too
        raise Refused("own-work", OWN_WORK)
    stopped = [] if record.erased else [Principal.restored(record.opening["principal"])]
    assurance = second_person(steward, "steward", *stopped)
    circuits = Circuits(store)
    if not await circuits.open_until(record.facts["owner"], record.facts["agent"]):
        raise Refused("review-closed", "the circuit is not open")
    body = {"by": steward.acting_for(), "reason": reason}
    try:
        await circuits.reset(
            record.facts, body | {"second_person": assurance if stopped else "asserted"}
        )
    except Conflict:
        raise Refused("review-closed", "the circuit has just been reset") from None
    return await _described(store, steward, record.id, None)


async def _described(store: Store, viewer: Principal, run: str, until: str | None) -> Json:
    seen = await listing.find(store, viewer, run)
    who = {"agent_id": seen.agent_id, "acting_for": seen.acting_for}
    return {"id": run, **who, "open_until": until}


def _name(owner: str, agent: str) -> str:
    return f"circuit:{owner}:{agent}"
