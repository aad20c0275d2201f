"""Lets a steward see whom the denial circuit has stopped, and let them go on."""

from pydantic import BaseModel, Field

from dd_harness.clock import stamp
from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.policy.circuit import Circuits
from dd_harness.review.second_person import OWN_WORK, second_person
from dd_harness.runs import listing
from dd_harness.runs.record import Record
from dd_harness.runs.view import owner_of, tenant_of, view
from dd_harness.store.protocol import Conflict, Store
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json

MAX_LISTED = 1000


class Circuit(BaseModel):
    id: str = Field(description="A run of that principal and agent; in a list, the last denial.")
    agent_id: str
    acting_for: ActingFor | None
    open_until: str | None


class OpenCircuits(BaseModel):
    items: list[Circuit] = Field(description=f"The {MAX_LISTED} that opened last, newest first.")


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
