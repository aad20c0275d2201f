"""Finds runs, for the routes and the commands alike.

A `viewer` of `None` is the operator, who holds the ledger's files and so sees every tenant.
"""

import asyncio
import base64
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from dd_harness.base import room
from dd_harness.base.clock import stamp
from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger import lookup, tallies
from dd_harness.ledger.entries import Damaged
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query, Reader, Row
from dd_harness.ledger.view import OVERSEERS, View, tenant_of, view, visible_to
from dd_sdk.contract import ActingFor, Envelope, Status
from dd_sdk.documents import Json

MAX_PAGE = 200

log = logging.getLogger(__name__)

Order = Literal["newest", "oldest"]
State = Literal[
    "working",
    "waiting",
    "input-required",
    "auth-required",
    "completed",
    "rejected",
    "failed",
    "canceled",
]


def _as_stamp(text: str) -> str:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        return stamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        wanted = "it should be a date or a time, such as 2026-03-01 or 2026-03-01T09:30:00Z"
        raise ValueError(wanted + (" (in a URL, + is %2B)" if " " in text else "")) from None


_AS_TYPED = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
Name = Annotated[str, Field(min_length=1, max_length=2048)]
Moment = Annotated[
    str,
    Field(
        max_length=64, json_schema_extra={"anyOf": [{"format": "date-time"}, {"format": "date"}]}
    ),
    AfterValidator(_as_stamp),
]


class Filters(BaseModel):
    """Every filter that is given must hold. An id may be in another case, or have stray spaces."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    agent: Name | None = Field(None, description="The agent's id.")
    principal: Name | None = Field(None, description="The id or name of whom it acted for.")
    app: Name | None = Field(
        None, description="The app whose user `principal` is. Alone: the app's own runs."
    )
    status: Annotated[Status, _AS_TYPED] | None = Field(
        None, description="The envelope's `outcome.status`."
    )
    state: Annotated[State, _AS_TYPED] | None = Field(
        None, description="The task's state, or `waiting` for a steward."
    )
    withheld: bool | None = Field(None, description="Whether its agent's answer was withheld.")
    since: Moment | None = Field(None, description="Begun at or after this; UTC unless it says.")
    until: Moment | None = Field(None, description="Begun before this.")
    source: Name | None = Field(None, description="The `source_id` of a cited record.")
    conversation: Name | None = Field(None, description="An A2A `contextId`.")
    run: Name | None = Field(None, description="A run's id, or the short form of it.")


class Paging(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    limit: int = Field(50, ge=1, le=MAX_PAGE, description="Items on a page, at most.")
    cursor: Name | None = Field(None, description="The `next` of the page before.")


class Search(Paging, Filters):
    """Which runs, and which page of them."""


Answer = Annotated[
    Literal["given", "withheld", "none"] | None,
    Field(description="What became of the agent's answer. Null until the run ends."),
]


class Summary(BaseModel):
    """A run without its content."""

    invocation_id: str
    agent_id: str
    state: State
    status: Status | None
    problem: str | None = Field(description="The slug of the problem, if it failed.")
    started: str
    updated: str
    acting_for: ActingFor | None
    task_id: str
    context_id: str | None
    parent: str | None
    erased: bool
    answer: Answer


class Page(BaseModel):
    items: list[Summary]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class Detail(BaseModel):
    """A run in full. It has no envelope while it works, and no content once erased."""

    invocation_id: str
    agent_id: str
    state: State
    started: str
    updated: str
    task_id: str
    context_id: str | None
    parent: str | None
    erased: bool
    answer: Answer
    decisions: list[dict[str, Any]] = Field(description="Who approved or rejected it, and why.")
    envelope: Envelope | None
    request: dict[str, Any] | None
    spans: list[dict[str, Any]]
    reply: dict[str, Any] | None = Field(description="What was released of a plain agent's task.")
    carried: list[str] = Field(description="The ids of its artifacts that earlier turns left.")
    receipt: str | None


def whom(principal: str | None, app: str | None, tenant: str) -> Principal | None:
    """The owner that ids name. Two apps may each have a user with the same id."""
    if principal is None:
        if app:
            raise Refused("invalid-params", "app says whose user a principal is; give both")
        return None
    return Principal(principal, "", tenant=tenant, via=Principal(app, "") if app else None)


async def query_for(
    store: Reader, viewer: Principal | None, filters: Filters, tenant: str = ""
) -> Query:
    """The store's query, for `selected`. The operator may keep to one `tenant`.

    Raises `Refused` for a filter that could mean several things.
    """
    visible = _visible(store, viewer)
    if viewer is None and tenant:
        visible = Query(tenant=tenant_of(store.keys, Principal("", "", tenant=tenant)))
    query = replace(
        visible,
        status=filters.status or ("failed" if filters.withheld else None),
        answer="withheld" if filters.withheld else None,
        states=[filters.state] if filters.state else None,
        since=filters.since,
        until=filters.until,
    )
    found: Json = {}
    principal, app = (filters.principal, filters.app) if filters.principal else (filters.app, None)
    if named := whom(principal, app, viewer.tenant if viewer else tenant):
        found["owner"] = await lookup.owner(store, visible, named)
    if filters.run:
        found["id"] = await lookup.run(store, visible, filters.run)
    if filters.agent:
        found["agent"] = await lookup.agent(store, visible, filters.agent)
    if filters.source:
        found["tag"] = await lookup.cited(store, visible, filters.source)
    if filters.conversation:
        found["context"] = await lookup.context(store, visible, filters.conversation)
    return replace(query, states=[]) if None in found.values() else replace(query, **found)


def _visible(store: Reader, viewer: Principal | None) -> Query:
    return visible_to(store.keys, viewer) if viewer else Query()


async def rows(
    store: Reader,
    query: Query,
    *,
    after: Row | None = None,
    order: Order = "newest",
    at_once: int = 500,
) -> AsyncIterator[Row]:
    """Every run of a query, in constant memory."""
    while batch := await store.runs(query, limit=at_once, after=after, order=order):
        for after in batch:
            yield after
        if len(batch) < at_once:
            return
        await asyncio.sleep(0)


async def selected(
    store: Reader,
    viewer: Principal | None,
    query: Query,
    filters: Filters,
    *,
    after: Row | None = None,
    order: Order = "newest",
    at_once: int = 500,
) -> AsyncIterator[Row]:
    """The `rows` of a query, with what the index cannot apply of its filters."""
    # What a failed run cited was withheld, and a match would give it away.
    hide_failed = filters.source and viewer and not viewer.roles & OVERSEERS
    async for row in rows(store, query, after=after, order=order, at_once=at_once):
        if (hide_failed and row.status == "failed") or (not viewer and await is_trial(store, row)):
            continue
        if filters.withheld is None or filters.withheld == await _is_withheld(store, row):
            yield row


async def _is_withheld(store: Reader, row: Row) -> bool:
    if row.answer is None and row.status == "failed":  # an earlier release wrote it
        record = Record(await store.entries(row.id, alone=True))
        return tallies.answer_of(store.keys, record) == "withheld"
    return row.answer == "withheld"


async def page(
    store: Reader,
    viewer: Principal | None,
    search: Search,
    *,
    tenant: str = "",
) -> Json:
    """A `Page`. Runs that begin meanwhile neither shift nor repeat those of later pages."""
    query = await query_for(store, viewer, search, tenant)
    return await page_of(store, viewer, query, search, "newest")


async def page_of(
    store: Reader,
    viewer: Principal | None,
    query: Query,
    paging: Paging,
    order: Order,
    describe: Callable[[Row], Awaitable[Json | None]] | None = None,
) -> Json:
    """One page, and the cursor of the next. Without `describe`, each item is a `Summary`."""
    after = await _row_at(store, viewer, paging.cursor) if paging.cursor else None
    filters, at_once = paging if isinstance(paging, Filters) else Filters(), paging.limit + 1
    describe = describe or partial(summary, store, viewer)
    items, filling, last = list[Json](), room.Page(paging.limit), ""
    async for row in selected(
        store, viewer, query, filters, after=after, order=order, at_once=at_once
    ):
        is_full = len(items) == paging.limit
        if (item := {} if is_full else await describe(row)) is None:
            continue
        if is_full or not filling.has_room_for(item):
            cursor = base64.urlsafe_b64encode(last.encode()).decode().rstrip("=")
            return {"items": items, "next": cursor}
        items.append(item)
        last = row.id
    return {"items": items, "next": None}


async def is_trial(store: Reader, row: Row) -> bool:
    """An evaluation's runs are in no tenant, so only the operator has to leave them out."""
    return Record(await store.entries(row.id, alone=True)).evaluation is not None


async def load(
    store: Reader, viewer: Principal | None, given: str, *, alone: bool = False
) -> Record | None:
    """Anybody's run by its whole id, or one that the viewer may see by its id as typed."""
    entries = await store.entries(given, alone=alone) if given.isascii() else None
    if not entries and (whole := await lookup.run(store, _visible(store, viewer), given)):
        entries = await store.entries(whole, alone=alone)
    return Record(entries) if entries else None


async def find(
    store: Reader, viewer: Principal | None, invocation_id: str, *, alone: bool = False
) -> View:
    """The viewer's view of a run. Someone else's run does not exist."""
    record = await load(store, viewer, invocation_id, alone=alone)
    seen = record and (
        view(store, record, viewer) if viewer else View(store, record, overseer=True)
    )
    if not seen:
        raise Refused("not-found", f"there is no run with the id {invocation_id[:64]!r}")
    return seen


async def summary(store: Reader, viewer: Principal | None, row: Row) -> Json:
    """A `Summary`. The index names no one, so who asked is read from the ledger."""
    await asyncio.sleep(0)  # a page of large runs must not hold up calls
    try:
        seen = await find(store, viewer, row.id, alone=True)
    except Damaged as error:  # one bad entry must not hide the rest of the page
        log.error("%s", error)
        return _from_the_index(row)
    return summary_of(seen, row)


def summary_of(seen: View, row: Row) -> Json:
    return _about(seen) | {
        "state": row.state,  # as it was beside this status: the run may have moved on since
        "status": row.status,
        "problem": row.problem,
        "acting_for": seen.acting_for,
    }


def detail(seen: View) -> Json:
    """A `Detail`."""
    had, output = seen.earlier.get("artifacts", ()), seen.output
    return _about(seen) | {
        "decisions": seen.decisions,
        "envelope": seen.document,
        "request": seen.request,
        "spans": seen.spans,
        "reply": seen.output.stored() if seen.output else None,
        "carried": [one["artifactId"] for one in had if output and output.holds(one)],
        "receipt": seen.receipt,
    }


def _from_the_index(row: Row) -> Json:
    kept = ("state", "status", "problem", "started", "updated", "parent", "answer")
    named = {"invocation_id": row.id, "agent_id": row.agent, "task_id": row.task}
    unknown = {"acting_for": None, "context_id": None, "erased": bool(row.erased)}
    return named | {name: getattr(row, name) for name in kept} | unknown


def _about(seen: View) -> Json:
    return {
        "invocation_id": seen.id,
        "agent_id": seen.agent_id,
        "state": seen.state,
        "started": seen.started,
        "updated": seen.updated,
        "task_id": seen.task_id,
        "context_id": seen.context_id or None,
        "parent": seen.parent,
        "erased": seen.erased,
        "answer": seen.answer,
    }


async def _row_at(store: Reader, viewer: Principal | None, cursor: str) -> Row:
    """A cursor names a run, not a place in an index, so it outlives the index."""
    visible = _visible(store, viewer)
    with suppress(ValueError):
        invocation_id = base64.urlsafe_b64decode(cursor + "==").decode("ascii")
        if found := await store.runs(replace(visible, id=invocation_id), limit=1):
            return found[0]
    raise Refused("invalid-params", "cursor is not the `next` of a page; begin again without it")
