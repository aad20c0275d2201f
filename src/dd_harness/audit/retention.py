"""Erases runs as they outlive `retention`, and ends those that stand in an erasure's way."""

import asyncio
import logging
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from dd_harness.base.clock import age_of, now, stamp
from dd_harness.base.errors import Refused
from dd_harness.conductor.harness import Harness
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing, lookup
from dd_harness.ledger.erasure import Erasure, Reason, deed, erase
from dd_harness.ledger.kinds import CANCELLATION
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query
from dd_harness.ledger.view import tenant_of

RETENTION = Principal("urn:dd-harness:retention", "The retention setting", "service")
"""Whom the ledger names as having erased."""
MAX_BETWEEN_SWEEPS = timedelta(hours=1)

log = logging.getLogger(__name__)


def enforce(harness: Harness, runs_dir: Path, retention: str) -> None:
    """Before the harness starts. Replicas take turns, and one that finds nothing writes nothing."""
    age, lives = age_of(retention), harness.replicas.holds if harness.replicas else None

    async def sweep() -> None:
        wanted = Erasure(before=stamp(now() - age), reason=f"retention: {retention}")
        done = await erase(
            harness.store, runs_dir, wanted, RETENTION, every_tenant=True, lives=lives
        )
        if done.erased:
            log.info("retention erased %d runs older than %s", done.erased, retention)
        if done.spared:
            log.warning("retention spared %d runs: %s", done.spared, done.spared_runs[0].why)

    async def keep_sweeping() -> None:
        while True:
            with suppress(Refused):  # the store has said why
                await harness.jobs.defer("retention", "")
            await asyncio.sleep(min(age, MAX_BETWEEN_SWEEPS).total_seconds())

    harness.jobs.define("retention", sweep)
    harness.lifetime.attach(chore=keep_sweeping)


class Cancellation(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    reason: Reason = Field(description="Kept for ever, so it should name no one.")


class Cancelled(BaseModel):
    invocation_id: str
    state: listing.State


async def cancel(
    harness: Harness, run: str, admin: Principal, reason: str, *, every_tenant: bool = False
) -> Cancelled:
    """End the task of anybody's run in the admin's tenant. The admin learns nothing of it."""
    store = harness.store
    within = Query(tenant=None if every_tenant else tenant_of(store.keys, admin))
    if (whole := await lookup.run(store, within, run)) is None:
        raise Refused("not-found", f"there is no run with the id {run[:64]!r}")
    record = Record(await store.entries(whole, alone=True))
    told = "an admin cancelled the task"
    ended = await harness.recovery.cancel(record.owner, record.task_id, None, told)
    facts, body = deed(store, admin, reason)
    await store.append(CANCELLATION.draft(facts, {**body, "chosen": {"run": ended.id}}))
    return Cancelled.model_validate({"invocation_id": ended.id, "state": ended.state})
