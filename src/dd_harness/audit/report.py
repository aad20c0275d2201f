"""Who used which agent in a period, what was refused, what it cost, and who approved what."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dd_harness.domain.principal import Principal
from dd_harness.ledger import tallies
from dd_harness.ledger.kinds import DECISION
from dd_harness.ledger.listing import Moment
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import AMOUNTS, Query, Reader, Tally
from dd_harness.ledger.view import visible_to
from dd_sdk.documents import Json


class Period(BaseModel):
    """A run belongs to the period in which it began."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    since: Moment | None = Field(None, description="From this on; UTC unless it says.")
    until: Moment | None = Field(None, description="Up to this, which is not included.")

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.since and self.until and self.since >= self.until:
            raise ValueError("until must be later than since, and is itself not included")
        return self


class Totals(BaseModel):
    runs: int = Field(description="Tool calls and other children count as runs of their own.")
    refused: int = Field(description="Calls that were refused, with or without a run.")
    withheld: int = Field(description="Runs whose agent answered, and whose caller got no answer.")
    approved: int = Field(description="Runs that a steward or the assessor approved.")
    input_tokens: int | None = Field(description="Those that were metered. Null: unknown.")
    output_tokens: int | None
    cost: dict[str, str] | None = Field(description="What is known, by currency. Null: unknown.")
    unmetered_runs: int = Field(description="Their agent was called, and its tokens are unknown.")
    unpriced_runs: int = Field(description="They called a model at an unknown cost.")


class Person(BaseModel):
    principal_id: str | None = Field(description="Null if no run that names them is left.")
    name: str | None
    app: str | None = Field(None, description="The app whose user they are.")
    pseudonym: str = Field(description="As in the ledger. Empty for callers who did not sign in.")


class OfAgent(Totals):
    agent_id: str | None = Field(description="Null for calls that named no agent that exists.")


class OfPrincipal(Totals, Person):
    agents: dict[str, int] = Field(description="Their runs, by agent.")


class OfApprover(Person):
    agents: dict[str, int] = Field(description="Their approvals, by agent or tool.")


class Report(Period):
    total: Totals
    by_agent: list[OfAgent]
    by_principal: list[OfPrincipal]
    by_approver: list[OfApprover]
    refused_for: dict[str, int] = Field(description="The refusals, by problem type.")
    withheld_for: dict[str, int] = Field(description="The withheld answers, by problem type.")


async def report(store: Reader, viewer: Principal | None, period: Period) -> Json:
    """A `Report` of the runs that the viewer may read. `None` is the operator, who reads all."""
    visible = visible_to(store.keys, viewer) if viewer else Query()
    found, people = await tallied(store, replace(visible, **dict(period)))
    by_agent, by_owner = _grouped(found, lambda t: t.agent), _grouped(found, lambda t: t.owner)
    by_approver = _grouped((t for t in found if t.approvals), lambda t: t.approver)
    principals: list[Json] = [
        await _principal(store, visible, owner)
        | totals(own)
        | {"agents": _counted((t.agent, t.runs) for t in own)}
        for owner, own in by_owner.items()
    ]
    approvers = [
        (people.get(name) or await _approver(store, visible, name))
        | {"agents": _counted((t.agent, t.approvals) for t in own)}
        for name, own in by_approver.items()
    ]
    agents: list[Json] = [
        {"agent_id": name or None} | totals(own) for name, own in by_agent.items()
    ]
    return dict(period) | {
        "total": totals(found),
        "by_agent": sorted(agents, key=lambda row: (-row["runs"], row["agent_id"] or "")),
        "by_principal": sorted(principals, key=lambda row: (-row["runs"], row["pseudonym"])),
        "by_approver": sorted(approvers, key=lambda row: -sum(row["agents"].values())),
        "refused_for": _counted((t.problem, t.refused) for t in found),
        "withheld_for": _counted((t.problem, t.withheld) for t in found),
    }


async def tallied(store: Reader, query: Query) -> tuple[list[Tally], dict[str, Json]]:
    """The tallies of all the query's runs, and those approvers to whom no tag leads."""
    found, untallied = await store.tallies(query)
    people: dict[str, Json] = {}
    for run in untallied:
        found += await _worked_out(store, run, people)
    return found, people


async def _worked_out(store: Reader, run: str, approvers: dict[str, Json]) -> list[Tally]:
    """Of a run that has no tallies in the index, nor the tags that lead to its approvers."""
    record = await _record(store, run)
    approvers |= _approvers(store, record)
    where: Json = {"agent": record.agent_id, "owner": record.owner}
    return [Tally(**one | where) for one in tallies.of_record(store.keys, record)["tallies"]]


def totals(some: list[Tally]) -> Json:
    columns = dict(zip(Tally._fields, zip(*some, strict=True), strict=False))
    sums = {name: sum(columns.get(name, ())) for name in AMOUNTS}
    by_currency = _grouped((t for t in some if t.currency), lambda t: t.currency)
    cost = {currency: _cost(by_currency[currency]) for currency in sorted(by_currency)}
    uncounted = sums["unmetered_runs"] and not sums["metered_runs"]
    unpriced = (sums["unmetered_runs"] or sums["unpriced_runs"]) and not cost
    return {name: sums.get(name) for name in Totals.model_fields} | {
        "input_tokens": None if uncounted else sums["input_tokens"],
        "output_tokens": None if uncounted else sums["output_tokens"],
        "cost": None if unpriced else cost,
    }


def _cost(some: list[Tally]) -> str:
    amount = tallies.amount_of(sum(t.millionths for t in some), sum(t.rest for t in some))
    return f"{amount.normalize():f}"


async def _principal(store: Reader, visible: Query, owner: str) -> Json:
    """The index names nobody, so the name is that in their newest run."""
    rows = await store.runs(replace(visible, owner=owner, erased=False), limit=1) if owner else ()
    record = await _record(store, rows[0].id) if rows else None
    if record is None or record.erased:
        return _person(owner)
    who = record.principal
    return _person(owner, who.id, who.name, who.via.id if who.via else None)


async def _approver(store: Reader, visible: Query, name: str) -> Json:
    rows = await store.runs(replace(visible, tag=name, erased=False), limit=1)
    known = _approvers(store, await _record(store, rows[0].id)) if rows else {}
    return known.get(name) or _person(name)


def _approvers(store: Reader, record: Record) -> dict[str, Json]:
    found = {}
    for decision in (entry.body for entry in record.of_kind(DECISION) if entry.body):
        name, assessor = tallies.approver_of(store.keys, decision), decision.get("assessor")
        by = decision.get("by") or {"principal_id": assessor, "name": f"{assessor} (the assessor)"}
        found[name] = _person(name, by["principal_id"], by["name"])
    return found


def _person(
    pseudonym: str, id: str | None = None, name: str | None = None, app: str | None = None
) -> Json:
    return {"principal_id": id, "name": name, "app": app, "pseudonym": pseudonym}


async def _record(store: Reader, run: str) -> Record:
    await asyncio.sleep(0)  # calls go first
    return Record(await store.entries(run, alone=True))


def _grouped(some: Iterable[Tally], key: Callable[[Tally], str]) -> dict[str, list[Tally]]:
    groups = defaultdict(list)
    for tally in some:
        groups[key(tally)].append(tally)
    return groups


def _counted(amounts: Iterable[tuple[str, int]]) -> dict[str, int]:
    counts = Counter[str]()
    for name, amount in amounts:
        counts[name] += amount
    return dict((+counts).most_common())
