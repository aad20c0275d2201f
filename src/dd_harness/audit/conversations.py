"""Conversations, derived from the ledger: one principal's runs under one A2A `contextId`."""

from dataclasses import replace
from functools import partial

from pydantic import BaseModel, Field

from dd_harness.base.errors import Refused
from dd_harness.domain.answer import strings_in
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing
from dd_harness.ledger.store import Query, Reader, Row
from dd_harness.ledger.view import owner_of
from dd_sdk.documents import Json

MAX_TITLE = 120


class Whose(listing.Paging):
    principal: listing.Name | None = Field(
        None, description="The id or name of whom they acted for."
    )
    app: listing.Name | None = Field(None, description="The app whose user `principal` is.")

    def filters(self, context_id: str | None = None) -> listing.Filters:
        given: Json = {"principal": self.principal, "app": self.app, "conversation": context_id}
        return listing.Filters.model_construct(None, **given)  # a context id may be of any length


class Conversation(BaseModel):
    context_id: str | None = Field(description="Null if its first and last runs are erased.")
    title: str | None = Field(description="How its first request begins. Null once erased.")
    started: str
    updated: str
    runs: int = Field(description="How many runs it has.")
    last: listing.Summary


class Conversations(BaseModel):
    items: list[Conversation]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


async def page(store: Reader, viewer: Principal, asked: Whose) -> Json:
    """`Conversations`, the one with the newest run first."""
    query = await listing.query_for(store, viewer, asked.filters())
    lasts = replace(query, last_in_conversation=True)
    describe = partial(_ending_in, store, viewer)
    return await listing.page_of(store, viewer, lasts, asked, "newest", describe)


async def runs(store: Reader, viewer: Principal, context_id: str, asked: Whose) -> Json:
    """A `Page` of one conversation, oldest first.

    Callers choose context ids, so two may choose the same. Without `principal` the conversation is
    the viewer's own if they have one, and else that of whoever used the id first.
    """
    anyones = await listing.query_for(store, viewer, asked.filters(context_id))
    own = [] if anyones.owner else [replace(anyones, owner=owner_of(store.keys, viewer))]
    for query in (*own, anyones):
        if first := await store.runs(query, limit=1, order="oldest"):
            theirs = replace(query, owner=first[0].owner)
            return await listing.page_of(store, viewer, theirs, asked, "oldest")
    raise Refused("not-found", f"there is no conversation with the id {context_id[:64]!r}")


async def _ending_in(store: Reader, viewer: Principal, row: Row) -> Json:
    own = Query(owner=row.owner, context=row.context)
    last = await listing.summary(store, viewer, row)
    (first,) = await store.runs(own, limit=1, order="oldest")
    opened = await listing.find(store, viewer, first.id, alone=True)
    asked = (opened.request or {}).get("input", {}) | {"schema_class": ""}
    return {
        "context_id": last["context_id"] or opened.context_id or None,
        "title": next(filter(str.strip, strings_in(asked)), "")[:MAX_TITLE] or None,
        "started": first.started,
        "updated": row.updated,
        "runs": await store.count(own),
        "last": last,
    }
