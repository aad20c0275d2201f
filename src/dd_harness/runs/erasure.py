"""Erases runs: chooses what must go together, and removes every copy of it."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from dd_harness.agents.events import PAUSED
from dd_harness.errors import Refused
from dd_harness.files import sync_directory
from dd_harness.identity.principal import Principal
from dd_harness.provenance import crate_path
from dd_harness.runs import listing
from dd_harness.runs.record import WAITING, WORKING
from dd_harness.runs.view import owner_of, tenant_of
from dd_harness.store.protocol import Query, Row, Store
from dd_sdk.documents import Json

RUNS_PER_ENTRY = 200
MAX_LISTED = 1000

Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class Erasure(BaseModel):
    """Which runs to erase. Give `run`, `principal` or `before`; all that are given must hold."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    run: listing.Name | None = Field(None, description="An invocation id.")
    principal: listing.Name | None = Field(None, description="The id of whom the runs acted for.")
    app: listing.Name | None = Field(None, description="The app that named them as its user.")
    before: listing.Moment | None = Field(None, description="Runs begun before this.")
    reason: Reason = Field(description="Kept for ever, so it should name no one.")
    dry_run: bool = Field(False, strict=True, description="Say what would go, and erase nothing.")

    @model_validator(mode="after")
    def _chooses_something(self) -> Self:
        if not (self.run or self.principal or self.before):
            raise ValueError("say which runs: by run, by principal or by age")
        return self


class Spared(BaseModel):
    invocation_id: str
    why: str


class Erased(BaseModel):
    dry_run: bool
    erased: int = Field(0, description="Runs erased, with those that had to go with them.")
    runs: list[str] = Field([], description=f"The first {MAX_LISTED} of their ids.")
    spared: int = Field(0, description="Runs that were chosen, and cannot be erased yet.")
    spared_runs: list[Spared] = Field([], description=f"The first {MAX_LISTED} of those.")


def deed(store: Store, who: Principal, **particulars: object) -> tuple[Json, Json]:
    """The facts and body with which the ledger records who did something to it."""
    facts = {"by": owner_of(store.keys, who)}
    return facts, {"by": who.acting_for() | {"tenant": who.tenant}, **particulars}


async def erase(
    store: Store,
    runs_dir: Path | None,
    wanted: Erasure,
    who: Principal,
    *,
    every_tenant: bool = False,
) -> Erased:
    """Erase within the tenant of `who`. The operator, who holds the files, has `every_tenant`."""
    named = listing.whom(wanted.principal, wanted.app, who.tenant)
    query = Query(
        id=wanted.run,
        tenant=None if every_tenant else tenant_of(store.keys, who),
        owner=owner_of(store.keys, named) if named else None,
        until=wanted.before,
        erased=None if wanted.run else False,
    )
    if wanted.run and not await store.count(Query(id=wanted.run, tenant=query.tenant)):
        raise Refused("not-found", f"there is no run with the id {wanted.run[:64]!r}")
    # The principal is recorded by pseudonym: the record of an erasure must not undo it.
    chosen = {"run": wanted.run, "owner": query.owner, "before": wanted.before}
    facts, body = deed(store, who, reason=wanted.reason, chosen=chosen)
    done = Erased(dry_run=wanted.dry_run)
    async for batch in _batches(store, query, done, await _replays(store)):
        ids = list({row.id: None for row in batch if not row.erased})
        if not wanted.dry_run:
            # Before, so that a crash leaves none; and after, as one may be written in between.
            crates = [crate_path(runs_dir, row.id) for row in batch] if runs_dir else []
            await asyncio.to_thread(_remove, crates)
            if ids:
                prefixes = {f"push:{row.task}:" for row in batch} | {*map(feedback_prefix, ids)}
                await store.erase(ids, sorted(prefixes), facts, body)
                await asyncio.to_thread(_remove, crates)
        done.erased += len(ids)
        done.runs += ids[: MAX_LISTED - len(done.runs)]
    return done


def feedback_prefix(run: str) -> str:
    """Begins the key of every entry about a run's feedback."""
    return f"feedback:{run}:"


async def _replays(store: Store) -> dict[str, list[str]]:
    """For each run that became a case, the runs in which evaluations sent its input again."""
    replays: dict[str, list[str]] = {}
    position = 0
    while batch := await store.scan("evaluation-end", after=position, limit=10):
        position = batch[-1][0]
        for case in (case for _, entry in batch for case in (entry.body or {}).get("cases") or ()):
            for side in (case["candidate"], case.get("baseline") or {}):
                if case.get("run") and side.get("invocation_id"):
                    replays.setdefault(case["run"], []).append(side["invocation_id"])
    return replays


async def _batches(
    store: Store, query: Query, done: Erased, replays: Mapping[str, list[str]]
) -> AsyncIterator[list[Row]]:
    """Whole families, a few at a time. Those that must stay are noted in `done`."""
    batch: list[Row] = []
    ahead: dict[str, str | None] = {}
    """Runs met as kin before their own turn, and why they stay, if they do."""
    async for row in listing.rows(store, query, order="oldest"):
        if row.id in ahead:
            why = ahead.pop(row.id)
        else:
            family = await _family(store, row)
            why = _why_spared(family, query.until)
            ahead |= {kin.id: why for kin in family if kin.position > row.position}
            batch += [] if why else [*family, *await _replayed(store, family, replays)]
        if why:
            done.spared += 1
            if len(done.spared_runs) < MAX_LISTED:
                done.spared_runs.append(Spared(invocation_id=row.id, why=why))
        if len(batch) >= RUNS_PER_ENTRY:
            yield batch
            batch = []
    if batch:
        yield batch


async def _replayed(store: Store, family: list[Row], replays: Mapping[str, list[str]]) -> list[Row]:
    """They go with their original whatever their age, as nobody waits on an evaluation's run."""
    found: list[Row] = []
    for replay in (replay for kin in family for replay in replays.get(kin.id, ())):
        for row in await store.runs(Query(id=replay)):
            found += await _family(store, row)
    return found


async def _family(store: Store, row: Row) -> list[Row]:
    """A later turn copies the earlier ones, and parent and child hold each other's words."""
    found, unvisited = {row.id: row}, [row]
    asked: set[Query] = set()
    while unvisited:
        one = unvisited.pop()
        ties = {Query(task=one.task), Query(parent=one.id)}
        for query in (ties | {Query(id=one.parent)} if one.parent else ties) - asked:
            asked.add(query)
            async for kin in listing.rows(store, query):
                if kin.id not in found:
                    found[kin.id] = kin
                    unvisited.append(kin)
    return sorted(found.values())


def _why_spared(family: list[Row], before: str | None) -> str | None:
    for row in family:
        if row.state in (WORKING, WAITING) or (row.state in PAUSED and row.latest):
            return f"run {row.id} has not ended (it is {row.state}); wait, or cancel its task"
        if before and row.started >= before:
            return f"it goes together with run {row.id}, which is not old enough"
    return None


def _remove(crates: Iterable[Path]) -> None:
    folders: dict[Path, set[str]] = {}
    for crate in crates:
        folders.setdefault(crate.parent, set()).add(crate.name)
    for folder, names in folders.items():
        halves = (p for p in folder.glob(".*.partial") if p.name[1:].rsplit(".", 2)[0] in names)
        for path in (*(folder / name for name in names), *halves):
            path.unlink(missing_ok=True)
        if folder.is_dir():
            sync_directory(folder)
