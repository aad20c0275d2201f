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
from dd_harness.ledger.feature_kinds import CIRCUIT, CircuitBody, CircuitFacts, circuit_key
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
        _, until = await self._last(owner, agent)
        return until if until and until > stamp() else None

    async def count_denial(self, options: DenialCircuit, run: Record) -> None:
        """Trips the circuit of a denied run, if it has had too many denials since it closed."""
        number, since = await self._last(run.owner, run.agent_id)
        query = Query(owner=run.owner, agent=run.agent_id, since=since)
        if trips(options, await self._decisions(query, max(options.in_a_row, options.of_last))):
            until = stamp(now() + timedelta(seconds=options.cool_down_s))
            with suppress(Conflict):  # another denial has just tripped it
                await self._write(run, number + 1, until, {"tripped_by": run.id})

    async def reset(self, run: Record, body: CircuitBody) -> None:
        """Closes the circuit of a run's principal and agent. Earlier denials no longer count."""
        number, _ = await self._last(run.owner, run.agent_id)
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

    async def _last(self, owner: str, agent: str) -> tuple[int, str | None]:
        """The number of the circuit's newest entry, and when that has it close."""
        number = await self._store.counter(circuit_key(owner, agent))
        key = circuit_key(owner, agent, number)
        last = await CIRCUIT.holder(self._store, key) if number else None
        return number, last.facts["until"] if last else None

    async def _write(self, run: Record, number: int, until: str, body: CircuitBody) -> None:
        facts: CircuitFacts = {
            "tenant": run.tenant,
            "owner": run.owner,
            "agent": run.agent_id,
            "until": until,
            "keys": [circuit_key(run.owner, run.agent_id, number)],
            "counts": {circuit_key(run.owner, run.agent_id): 1},
        }
        await self._store.append(CIRCUIT.draft(facts, body))


async def open_circuits(store: Store, overseer: Principal) -> Json:
    tenant, moment = tenant_of(store.keys, overseer), stamp()
    tripped: dict[tuple[str, str], tuple[str, str]] = {}
    async for _, entry in CIRCUIT.scan(store):
        facts, body = entry.facts, entry.body
        tripped.pop(which := (facts["owner"], facts["agent"]), None)
        if facts["tenant"] == tenant and facts["until"] > moment and body and "tripped_by" in body:
            tripped[which] = body["tripped_by"], facts["until"]
    newest = [*reversed(tripped.values())][:MAX_LISTED]
    return {"items": [await _described(store, overseer, run, until) for run, until in newest]}


async def reset_circuit(store: Store, steward: Principal, invocation_id: str, reason: str) -> Json:
    """Any run of a principal and an agent names their circuit, so a refused one will do."""
    record = await listing.load(store, steward, invocation_id)
    if not record or not view(store, record, steward):
        raise Refused("not-found", "there is no circuit with this id")
    if record.belongs_to(owner_of(store.keys, steward)):  # this holds of an erased run too
        raise Refused("own-work", OWN_WORK)
    stopped = [] if record.erased else [record.principal]
    assurance = second_person(steward, "steward", *stopped)
    circuits = Circuits(store)
    if not await circuits.open_until(record.owner, record.agent_id):
        raise Refused("review-closed", "the circuit is not open")
    body: CircuitBody = {"by": steward.acting_for(), "reason": reason}
    body["second_person"] = assurance if stopped else "asserted"
    try:
        await circuits.reset(record, body)
    except Conflict:
        raise Refused("review-closed", "the circuit has just been reset") from None
    return await _described(store, steward, record.id, None)


async def _described(store: Store, viewer: Principal, run: str, until: str | None) -> Json:
    seen = await listing.find(store, viewer, run)
    who = {"agent_id": seen.agent_id, "acting_for": seen.acting_for}
    return {"id": run, **who, "open_until": until}
