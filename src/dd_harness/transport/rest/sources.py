"""The routes by which an auditor or a steward reads the pinned sources."""

import asyncio
from collections import Counter
from itertools import islice

from pydantic import BaseModel, Field
from starlette.routing import BaseRoute

from dd_harness.audit.source_changes import Kind, changes
from dd_harness.base.clock import now
from dd_harness.base.errors import Refused
from dd_harness.base.room import Page
from dd_harness.domain.principal import Principal
from dd_harness.ledger.listing import MAX_PAGE, Name
from dd_harness.ledger.view import OVERSEERS
from dd_harness.sources.library import Sources
from dd_harness.sources.table import SearchTooSlow, Source
from dd_harness.transport import http
from dd_harness.transport.rest.operations import Given, Operations
from dd_sdk.contract import Evidence


class PinnedSource(BaseModel):
    snapshot_refs: list[str]
    records: int
    sha256: str
    origin: str | None
    licence: str | None
    date: str | None
    stale: str | None = Field(description="A sentence, once it is older than its pin allows.")


class PinnedSources(BaseModel):
    items: list[PinnedSource]


class RecordSearch(Given):
    q: Name | None = Field(None, description="Words to search for. Unset: the first records by id.")
    source_id: Name | None = Field(None, description="Just this record, if the source holds it.")
    limit: int = Field(25, ge=1, le=MAX_PAGE)


class Records(BaseModel):
    items: list[Evidence]


class Comparison(Given):
    against: Name | None = Field(None, description="The older version's ref. Unset: itself.")


class RecordChange(BaseModel):
    source_id: str
    kind: Kind
    fields: list[str]


class RecordChanges(BaseModel):
    counts: dict[Kind, int]
    items: list[RecordChange] = Field(description=f"The first {MAX_PAGE} or 4 MiB, by id.")


def routes(site: http.Site) -> list[BaseRoute]:
    api, one = Operations(site), "/sources/{id:path}"
    comparing = asyncio.Lock()

    def readable(caller: Principal) -> Sources:
        own = site.harness.snapshot.sources.of_tenant(caller.tenant)
        return Sources(s for s in own if s.pin.scope is None or s.pin.scope in caller.scopes)

    def named(caller: Principal, ref: str) -> Source:
        if (source := readable(caller).get(ref)) is None:
            raise Refused("not-found", f"no source is pinned as {ref[:256]!r}")
        return source

    @api.route("GET", "/sources", "List the pinned sources", who=OVERSEERS, reply=PinnedSources)
    async def list_sources(caller: Principal) -> PinnedSources:
        """Without other tenants' sources, and those that need a scope which the caller lacks."""
        return PinnedSources(items=[_described(source) for source in readable(caller)])

    @api.route(
        "GET",
        f"{one}/records",
        "Find records",
        who=OVERSEERS,
        reply=Records,
        refuses=["overloaded"],
    )
    async def find_records(caller: Principal, id: str, query: RecordSearch) -> Records:
        """The id is a snapshot ref. There are fewer than `limit` where more would pass 4 MiB."""
        return await asyncio.to_thread(_records, named(caller, id), id, query)

    @api.route("GET", f"{one}/changes", "Compare two versions", who=OVERSEERS, reply=RecordChanges)
    async def compare_versions(caller: Principal, id: str, query: Comparison) -> RecordChanges:
        new, old = named(caller, id), named(caller, query.against or id)
        async with comparing:  # each reads both sources whole
            return await asyncio.to_thread(_compared, old, new)

    return api.routes


def _described(source: Source) -> PinnedSource:
    told = source.pin.model_dump(include={"snapshot_refs", "sha256", "origin", "licence", "date"})
    return PinnedSource(**told, records=source.size, stale=source.staleness(now()))


def _records(source: Source, ref: str, search: RecordSearch) -> Records:
    try:
        if search.source_id:
            found = [record] if (record := source.get(search.source_id)) else []
        elif search.q:
            found = source.search(search.q, search.limit)
        else:
            found = list(islice(source.records(), search.limit))
    except SearchTooSlow as error:
        raise Refused("overloaded", str(error)) from None
    items = (
        Evidence(
            source_id=r.source_id, content_hash=r.content_hash, snapshot_ref=ref, content=r.content
        )
        for r in found
    )
    return Records(items=Page(search.limit).of(items))


def _compared(old: Source, new: Source) -> RecordChanges:
    counts, items = Counter[Kind](), list[RecordChange]()
    for change in changes(old, new):
        counts[change.kind] += 1
        if len(items) < MAX_PAGE:
            items.append(
                RecordChange(source_id=change.source_id, kind=change.kind, fields=change.fields)
            )
    return RecordChanges(counts=counts, items=Page(MAX_PAGE).of(items))
