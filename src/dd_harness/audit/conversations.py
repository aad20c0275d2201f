"""Conversations, derived from the ledger: one principal's runs under one A2A `contextId`."""

from dataclasses import replace

from pydantic import BaseModel, Field

from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing
from dd_harness.ledger.store import Query, Reader, Row
from dd_harness.ledger.view import context_of
from dd_sdk.documents import Json


class Whose(listing.Paging):
    principal: listing.Name | None = Field(None, description="The id of whom the runs acted for.")


class Conversation(BaseModel):
    context_id: str | None = Field(description="Null if its first and last runs are erased.")
    started: str
    updated: str
    runs: int = Field(description="How many runs it has.")
    last: listing.Summary


class Conversations(BaseModel):
    items: list[Conversation]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


async def page(store: Reader, viewer: Principal, asked: Whose) -> Json:
    """`Conversations`, the one with the newest run first."""
    query = listing.query_for(store.keys, viewer, listing.Filters(principal=asked.principal))
    lasts = replace(query, last_in_conversation=True)
    found, following = await listing.page_of_rows(store, viewer, lasts, asked)
    return {"items": [await _ending_in(store, viewer, row) for row in found], "next": following}


async def runs(store: Reader, viewer: Principal, context_id: str, asked: Whose) -> Json:
    """A `Page` of one conversation, oldest first.

    Callers choose context ids, so two may choose the same. Without `principal` the conversation is
    the viewer's own if they have one, and else that of whoever used the id first.
    """
    for principal in (asked.principal,) if asked.principal else (viewer.id, None):
        query = listing.query_for(store.keys, viewer, listing.Filters(principal=principal))
        query = replace(query, context=context_of(store.keys, context_id))
        if first := await store.runs(query, limit=1, order="oldest"):
            query = replace(query, owner=first[0].owner)
            return await listing.page_of(store, viewer, query, asked, "oldest")
    raise Refused("not-found", f"there is no conversation with the id {context_id[:64]!r}")


async def _ending_in(store: Reader, viewer: Principal, row: Row) -> Json:
    own = Query(owner=row.owner, context=row.context)
    last = await listing.summary(store, viewer, row)
    (first,) = await store.runs(own, limit=1, order="oldest")
    context_id = last["context_id"] or (await listing.summary(store, viewer, first))["context_id"]
    times = {"started": first.started, "updated": row.updated}
    return {"context_id": context_id, **times, "runs": await store.count(own), "last": last}
