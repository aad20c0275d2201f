"""Gives runs out in bulk, as JSONL or CSV, once the ledger says who took them."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Literal

from pydantic import Field

from dd_harness.audit.report import totals
from dd_harness.audit.signed_rows import Csv, JsonLines, as_cell, signed
from dd_harness.base.clock import stamp
from dd_harness.base.room import aside
from dd_harness.domain.attachments import without_bytes
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing, receipts
from dd_harness.ledger.erasure import deed
from dd_harness.ledger.kinds import EXPORT, ExportBody
from dd_harness.ledger.store import Row, Store
from dd_harness.ledger.view import OVERSEERS, View
from dd_sdk.documents import Json

MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv; charset=utf-8"}
COLUMNS = (
    *("invocation_id", "started", "updated", "agent_id", "state", "status", "problem"),
    *("principal_id", "principal_name", "task_id", "context_id", "parent", "erased", "answer"),
    *("input_tokens", "output_tokens", "cost", "currency", "approver_id", "approver_name"),
)
CONTENT_COLUMNS = ("statement", "cited", "input", "payload", "reply", "receipt")


class Export(listing.Filters):
    """Which runs, and in what form."""

    format: Literal["jsonl", "csv"] = "jsonl"
    content: bool | None = Field(
        None, description="With requests, answers and receipts. Default: in JSONL, and not in CSV."
    )


async def export(
    store: Store, wanted: Export, who: Principal, *, every_tenant: bool = False
) -> AsyncIterator[bytes]:
    """Record the export, and give its lines: what `who` may see of runs begun by now."""
    viewer, is_csv = None if every_tenant else who, wanted.format == "csv"
    content = not is_csv if wanted.content is None else wanted.content
    query = await listing.query_for(store, viewer, wanted)
    query = replace(query, until=min(filter(None, (query.until, stamp()))))
    if wanted.withheld is None:
        count = await store.count(query)
    else:
        count = sum([1 async for _ in listing.selected(store, viewer, query, wanted)])
    # The query holds pseudonyms where the filters name people.
    chosen = {name: value for name, value in vars(query).items() if value is not None}
    facts, body = deed(store, who)
    said: ExportBody = {**body, "format": wanted.format, "content": content, "chosen": chosen}
    entry = await store.append(EXPORT.draft({**facts, "count": count}, said))
    about = {
        "at": entry.at,
        "of": "ledger" if every_tenant else "tenant" if who.roles & OVERSEERS else "caller",
        "filters": wanted.model_dump(exclude={"format", "content"}, exclude_none=True),
    }
    columns = COLUMNS + CONTENT_COLUMNS * content

    def described(seen: View, row: Row) -> Json:
        run = _short(seen, row)
        if not is_csv:
            return run | (listing.detail(seen) if content else {})
        run |= _content(seen) if content else {}
        return {column: as_cell(run[column]) for column in columns}

    async def rows() -> AsyncIterator[Json]:
        async for row in listing.selected(store, viewer, query, wanted, order="oldest", at_once=50):
            seen = await listing.find(store, viewer, row.id, alone=not content)
            yield await aside(seen.weight(), described, seen, row)
            await asyncio.sleep(0)  # sending a row to a quick reader never waits

    def sign(proven: Json) -> str:
        return receipts.export(store.keys, store.ledger_id, entry, about | proven)

    return signed(Csv(columns) if is_csv else JsonLines(), rows(), sign)


def _short(seen: View, row: Row) -> Json:
    """Tokens and cost are null unless all of them are known, so that no sum is quietly short."""
    who, used = seen.acting_for or {}, totals(seen.tallies)
    metered = not used["unmetered_runs"]
    cost = used["cost"] if metered and not used["unpriced_runs"] else None
    approvers = [
        one.get("by") or {"principal_id": one["assessor"], "name": "the assessor"}
        for one in seen.decisions
        if one["decision"] == "approve"
    ]
    return listing.summary_of(seen, row) | {
        "principal_id": who.get("principal_id"),
        "principal_name": who.get("name"),
        "input_tokens": used["input_tokens"] if metered else None,
        "output_tokens": used["output_tokens"] if metered else None,
        "cost": None if cost is None else "; ".join(cost.values()) or "0",
        "currency": "; ".join(cost or ()) or None,
        "approver_id": "; ".join(by["principal_id"] for by in approvers) or None,
        "approver_name": "; ".join(by["name"] for by in approvers) or None,
    }


def _content(seen: View) -> Json:
    envelope = seen.document or {}
    return {
        "statement": envelope.get("outcome", {}).get("statement"),
        "cited": [item["source_id"] for item in envelope.get("evidence", ())] or None,
        "input": without_bytes((seen.request or {}).get("input")),
        "payload": without_bytes(envelope.get("payload")),
        "reply": without_bytes(seen.output.stored()) if seen.output else None,
        "receipt": seen.receipt,
    }
