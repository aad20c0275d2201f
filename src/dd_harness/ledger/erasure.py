"""Erases runs: chooses what must go together, and removes every copy of it.

An entry cannot be erased in part. So a report is written again without the values, as a revision,
and the entry that held it before is erased.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import count
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from dd_harness.base import cached
from dd_harness.base.errors import Refused
from dd_harness.domain.events import PAUSED
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing, lookup, tallies
from dd_harness.ledger.crates import hold_crates
from dd_harness.ledger.feature_kinds import (
    EVALUATION,
    EVALUATION_END,
    EVALUATION_REVISION,
    FEEDBACK_STEP,
    EvaluationEnd,
    EvaluationEndFacts,
    EvaluationStart,
    StoredCase,
    evaluation_key,
    feedback_prefix,
)
from dd_harness.ledger.kinds import ActorBody, ActorFacts
from dd_harness.ledger.record import WAITING, WORKING, Record, facts_in
from dd_harness.ledger.runs_directory import TornLine, remove, remove_crates, torn_lines
from dd_harness.ledger.store import Conflict, Query, Reader, Row, Store
from dd_harness.ledger.view import owner_of, tenant_of

_LIKE_ENOUGH = 0.75
_COMPARED = 200
"""Characters. Comparing is quadratic."""


async def namesakes(store: Reader, given: str, tenant: str | None) -> list[Principal]:
    """Principals with an id or name like `given`, the likest first. `tenant` is a pseudonym."""
    found = [
        (_likeness(given, one), one) for one in await lookup.people(store, Query(tenant=tenant))
    ]
    found.sort(key=lambda pair: -pair[0])
    return [one for likeness, one in found[: lookup.MAX_OFFERED] if likeness >= _LIKE_ENOUGH]


def _likeness(given: str, one: Principal) -> float:
    """The issuer's part of an id is left out, or everyone would be like everyone."""
    given, whole, name = given.strip().casefold(), one.id.casefold(), one.name.casefold()
    ours, theirs = (re.split("[/:#|]", text.rstrip("/"))[-1] for text in (given, whole))
    ratios = (
        SequenceMatcher(None, ours[:_COMPARED], t[:_COMPARED]).ratio() for t in (theirs, name)
    )
    return max(*ratios, _LIKE_ENOUGH if given in whole or given in name else 0)


Lives = Callable[[str], Awaitable[bool]] | None
"""Whether another replica, by its name, is still there. `None` where there are no replicas."""

_ERASED_MISS = dict.fromkeys(("field", "expected", "found"), "(erased)")

running_here: set[str] = set()
"""A start with no end was cut off, unless it is here or its replica lives."""


@contextmanager
def under_way(name: str) -> Iterator[None]:
    running_here.add(name)
    try:
        yield
    finally:
        running_here.discard(name)


async def ending(store: Reader, name: str) -> EvaluationEnd | None:
    """The entry that holds an ended evaluation's report now."""
    entry = await EVALUATION_END.holder(store, evaluation_key(name, "end"))
    while entry and (revised := await EVALUATION_REVISION.holder(store, _next_key(entry))):
        entry = revised
    return entry


@dataclass
class Copies:
    """An index of every evaluation, without the reports' text."""

    starts: list[EvaluationStart] = field(default_factory=list)
    replays: dict[str, list[str]] = field(default_factory=dict)
    """For each run that became a case, the runs in which evaluations sent its input again."""
    reports: dict[str, set[str]] = field(default_factory=dict)
    """For each run, the evaluations whose reports have a case that it was, or that came of it."""
    running: list[EvaluationStart] = field(default_factory=list)
    cut_off: list[EvaluationStart] = field(default_factory=list)
    """These starts have runs that no report lists."""

    @classmethod
    async def of(cls, store: Reader, lives: Lives) -> "Copies":
        copies = cls()
        async for _, start in EVALUATION.scan(store):
            name, replica = start.facts["id"], start.facts.get("replica")
            running = name in running_here or bool(lives and replica and await lives(replica))
            end = await ending(store, name)
            copies.starts.append(start)
            if running and not end:
                copies.running.append(start)
            elif not end or end.facts["ended"] != "finished":
                copies.cut_off.append(start)
            for case in _cases(end) if end else ():
                if original := case.get("run"):
                    copies.replays.setdefault(original, []).extend(_tries(case))
                for run in _runs(case):
                    copies.reports.setdefault(run, set()).add(name)
        return copies


async def revise(store: Store, name: str, runs: Collection[str]) -> list[str]:
    """Write a report again without those runs' values. Gives the keys of the entries to erase."""
    while True:
        last = await ending(store, name)
        assert last
        cases = [_bare(c) if any(r in runs for r in _runs(c)) else c for c in _cases(last)]
        number = last.facts.get("revision", 0)
        if cases == _cases(last):  # a crash may have come between a revision and its erasure
            return [_key_of(name, earlier) for earlier in range(number)]
        facts: EvaluationEndFacts = {
            **last.facts,
            "revision": number + 1,
            "keys": [_next_key(last)],
        }
        with suppress(Conflict):
            await store.append(
                EVALUATION_REVISION.draft(facts, {**(last.body or {}), "cases": cases})
            )


def _key_of(name: str, revision: int) -> str:
    """None begins another, as an erasure takes keys by their prefixes."""
    return evaluation_key(name, f"revision:{revision}:" if revision else "end")


def _next_key(report: EvaluationEnd) -> str:
    return _key_of(report.facts["id"], report.facts.get("revision", 0) + 1)


def _cases(report: EvaluationEnd) -> list[StoredCase]:
    return (report.body or {}).get("cases") or []


def _tries(case: StoredCase) -> list[str]:
    results = filter(None, (case.get("candidate"), case.get("baseline")))
    return [run for result in results if (run := result.get("invocation_id"))]


def _runs(case: StoredCase) -> list[str]:
    return _tries(case) + ([run] if (run := case.get("run")) else [])


def _bare(case: StoredCase) -> StoredCase:
    """A case without its values. Verdicts and figures stay, so scores and the gate's answer do."""
    bare = case.copy()
    bare.pop("input", None)
    if (candidate := case.get("candidate")) and candidate.get("misses"):
        bare["candidate"] = {**candidate, "misses": [_ERASED_MISS]}
    if (baseline := case.get("baseline")) and baseline.get("misses"):
        bare["baseline"] = {**baseline, "misses": [_ERASED_MISS]}
    return bare


RUNS_PER_ENTRY = 200
MAX_LISTED = 1000
NOBODY = "nothing was erased"
"""Begins the refusal of a principal who matches nobody."""
STAYS = (
    "In the ledger's headers: each run's times, agent, outcome and cost, under pseudonyms.",
    "In stored profiles and releases: the ids under `roles`. In exceptions: whom they are for.",
    "In the ledger: the name and words of whoever erased, exported, evaluated or published, or "
    "cancelled, reviewed or corrected another's run.",
    "In projects: all that was recorded there. Delete a project to erase it.",
    "Outside the harness: backups, exports, downloaded crates, logs, traces, agents' own copies, "
    "and a database's write-ahead log and old row versions.",
)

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
    torn_lines: int = Field(0, description="Chosen entries that a crash had cut short, removed.")
    stays: list[str] = Field([*STAYS], description="What no erasure reaches, and where.")


def deed(store: Store, who: Principal, reason: str | None = None) -> tuple[ActorFacts, ActorBody]:
    """The facts and body with which the ledger records who did something to it, and why."""
    body: ActorBody = {"by": who.acting_for() | {"tenant": who.tenant}}
    if reason is not None:
        body["reason"] = reason
    return {"by": owner_of(store.keys, who)}, body


async def erase(
    store: Store,
    runs_dir: Path | None,
    wanted: Erasure,
    who: Principal,
    *,
    every_tenant: bool = False,
    lives: Lives = None,
) -> Erased:
    """Erase within the tenant of `who`. The operator, who holds the files, has `every_tenant`.

    Raises `Refused` (not-found) for a run or a principal of which nothing was ever recorded.
    """
    named = listing.whom(wanted.principal, wanted.app, who.tenant)
    query = Query(
        id=wanted.run,
        tenant=None if every_tenant else tenant_of(store.keys, who),
        owner=owner_of(store.keys, named) if named else None,
        until=wanted.before,
        # Those erased before are chosen again, for what an earlier release left of them.
        erased=None if wanted.run or named else False,
    )
    # The principal is recorded by pseudonym: the record of an erasure must not undo it.
    chosen = {"run": wanted.run, "owner": query.owner, "before": wanted.before}
    facts, body = deed(store, who, wanted.reason)
    record: tuple[ActorFacts, ActorBody] = facts, {**body, "chosen": chosen}
    sweep = _Sweep(store, runs_dir, await Copies.of(store, lives), record, wanted.dry_run)
    queries = [query, *sweep.evaluations_within(query, who)]
    torn = await asyncio.to_thread(list, torn_lines(runs_dir) if runs_dir else ())
    if not any(_is_among(line, replace(query, until=None)) for line in torn):
        await _check_known(store, wanted, queries, who)
    await sweep.through(queries, [line.path for line in torn if _is_among(line, query)])
    return sweep.done


async def _check_known(store: Store, wanted: Erasure, queries: list[Query], who: Principal) -> None:
    tenant = queries[0].tenant
    if wanted.run and not await store.count(Query(id=wanted.run, tenant=tenant)):
        meant = await lookup.run(store, Query(tenant=tenant), wanted.run)
        offer = f"; an erasure takes a whole id, and this could mean {meant}" if meant else ""
        raise Refused("not-found", f"there is no run with the id {wanted.run[:64]!r}{offer}")
    if not wanted.principal:
        return
    for query in queries:
        if await store.runs(replace(query, until=None), limit=1):
            return
    like = [
        lookup.described(one, who.tenant)
        for one in await namesakes(store, wanted.principal, tenant)
    ]
    offer = f"it could mean {', '.join(like)}" if like else "`runs list --json` shows the ids"
    which = "that run never" if wanted.run else "no run"
    detail = f"{NOBODY}: {which} acted for {wanted.principal[:200]!r}; {offer}"
    raise Refused("not-found", detail)


def _is_among(line: TornLine, query: Query) -> bool:
    """A run whose first entry was torn is in no index, so the line itself is asked."""
    wanted = {"run": query.id, "owner": query.owner, "tenant": query.tenant}
    chosen = all(value in (None, line.field(name)) for name, value in wanted.items())
    return chosen and (query.until is None or (line.field("at") or "") < query.until)


class _Sweep:
    """One erasure on its way through the ledger. It notes in `done` what goes and what stays."""

    def __init__(
        self,
        store: Store,
        runs_dir: Path | None,
        copies: Copies,
        record: tuple[ActorFacts, ActorBody],
        dry_run: bool,
    ) -> None:
        self.done = Erased(dry_run=dry_run)
        self._store = store
        self._runs_dir = runs_dir
        self._copies = copies
        self._record = record
        self._recorded = False
        self._swept: set[str] = set()
        """The evaluations that were cut off, and whose unlisted runs have been taken."""

    def evaluations_within(self, query: Query, who: Principal) -> Iterator[Query]:
        """An evaluation is a tenant of its own. Its runs are chosen as those of whoever ran it."""
        if query.id or not (query.tenant or query.owner):
            return
        for facts in (start.facts for start in self._copies.starts):
            theirs = query.owner in (None, facts["by"])
            if theirs and facts["tenant"] == tenant_of(self._store.keys, who):
                played = replace(who, evaluation=facts["id"])
                yield replace(query, tenant=tenant_of(self._store.keys, played), owner=None)

    async def through(self, queries: list[Query], torn: list[Path]) -> None:
        """Runs that evaluations touched wait until last, so that each report is revised once."""
        batch: dict[str, Row] = {}
        last: dict[str, list[Row]] = {}
        for query in queries:
            async for family, replays in self._families(query):
                if replays or await self._is_evaluated(family):
                    last |= {row.id: kin for kin in (family, *replays) for row in kin}
                else:
                    batch |= {row.id: row for row in family}
                if len(batch) >= RUNS_PER_ENTRY:
                    await self._remove(batch)
                    batch = {}
        await self._revise_reports(last)
        taken: set[str] = set()
        for run, family in last.items():
            if run not in taken:
                taken.update(row.id for row in family)
                batch |= {row.id: row for row in family}
            if len(batch) >= RUNS_PER_ENTRY:
                await self._remove(batch)
                batch = {}
        await self._remove(batch)
        self.done.torn_lines = len(torn)
        if torn and not self.done.dry_run:
            if not self._recorded:
                await self._erase([], [])
            await asyncio.to_thread(remove, torn)

    async def _families(self, query: Query) -> AsyncIterator[tuple[list[Row], list[list[Row]]]]:
        """Each family that may go, with the families that replayed it."""
        ahead: dict[str, str | None] = {}
        """Runs met as kin before their own turn, and why they stay, if they do."""
        async for row in listing.rows(self._store, query, order="oldest"):
            if row.id in ahead:
                why = ahead.pop(row.id)
            else:
                family = await _family(self._store, row)
                why = _why_spared(family, query.until) or await self._why_in_use(family)
                ahead |= {kin.id: why for kin in family if kin.position > row.position}
                if not why:
                    replays = await self._replays(family)
                    yield family, [await _family(self._store, one) for one in replays]
            if why:
                self.done.spared += 1
                if len(self.done.spared_runs) < MAX_LISTED:
                    self.done.spared_runs.append(Spared(invocation_id=row.id, why=why))

    async def _is_evaluated(self, family: list[Row]) -> bool:
        if any(row.id in self._copies.reports for row in family):
            return True
        return bool(self._copies.cut_off) and await listing.is_trial(self._store, family[0])

    async def _why_in_use(self, family: list[Row]) -> str | None:
        for start in self._copies.running:
            name, first = start.facts["id"], (await self._store.entries(family[0].id))[0]
            if facts_in(first).get("evaluation") == name or await self._may_replay(start, family):
                return f"the evaluation {name} is using it; wait, or cancel that"
        return None

    async def _replays(self, family: list[Row]) -> list[Row]:
        """They go with their original whatever their age, as nobody waits on an evaluation's run.

        An evaluation that was cut off does not say what each of its last runs replayed. All go.
        """
        found: list[Row] = []
        for replay in (replay for row in family for replay in self._copies.replays.get(row.id, ())):
            found += await self._store.runs(Query(id=replay))
        for start in self._copies.cut_off:
            if start.facts["id"] not in self._swept and await self._may_replay(start, family):
                self._swept.add(start.facts["id"])
                async for row in listing.rows(self._store, await self._runs_of(start)):
                    found += [] if row.parent or row.id in self._copies.reports else [row]
        return found

    async def _runs_of(self, start: EvaluationStart) -> Query:
        """Its tenant's pseudonym cannot be worked out from the start, but its first run has it."""
        async for row in listing.rows(self._store, Query(since=start.at), order="oldest"):
            if Record(await self._store.entries(row.id)).evaluation == start.facts["id"]:
                return Query(tenant=row.tenant)
        return Query(states=[])

    async def _may_replay(self, start: EvaluationStart, family: list[Row]) -> bool:
        """Whether a correction had made a case of one of the runs when the evaluation began."""
        for row in (row for row in family if row.tenant == start.facts["tenant"]):
            for number in count(1):
                key = f"{feedback_prefix(row.id)}{number}"
                if not await self._store.holder(key):
                    break
                step = await FEEDBACK_STEP.holder(self._store, f"{key}:decided")
                if step and step.facts["action"] == "verify" and step.at <= start.at:
                    return True
        return False

    async def _revise_reports(self, runs: dict[str, list[Row]]) -> None:
        """Before the runs go: after a crash here, the same erasure chooses them again."""
        if self.done.dry_run:
            return
        for name in sorted({name for run in runs for name in self._copies.reports.get(run, ())}):
            earlier = await revise(self._store, name, runs)
            if left := [k for k in earlier if (held := await self._store.holder(k)) and held.body]:
                await self._erase([], left)

    async def _remove(self, batch: dict[str, Row]) -> None:
        ids = [row.id for row in batch.values() if not row.erased]
        if not self.done.dry_run:
            old = (row.id for row in batch.values() if row.answer is None and not row.erased)
            await asyncio.gather(*(tallies.keep(self._store, run) for run in old))
            try:
                async with hold_crates(self._store):
                    if self._runs_dir:
                        await asyncio.to_thread(remove_crates, self._runs_dir, batch)
                    if ids:
                        keys = {f"push:{row.task}:" for row in batch.values()}
                        keys |= {*map(feedback_prefix, ids), *(f"sealed:{run}" for run in ids)}
                        await self._erase(ids, sorted(keys))
            finally:  # the store finishes an erasure that fails once it is recorded
                cached.forget(batch.keys())
        self.done.erased += len(ids)
        self.done.runs += ids[: MAX_LISTED - len(self.done.runs)]

    async def _erase(self, runs: list[str], key_prefixes: list[str]) -> None:
        await self._store.erase(runs, key_prefixes, *self._record)
        self._recorded = True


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
            how = f"`dd-harness runs cancel {row.id} --reason TEXT` (POST /runs/{{id}}/cancel)"
            return f"run {row.id} has not ended (it is {row.state}); wait, or end it with {how}"
        if before and row.started >= before:
            return f"it goes together with run {row.id}, which is not old enough"
    return None
