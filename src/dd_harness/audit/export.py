"""Gives runs out in bulk, as JSONL or CSV, once the ledger says who took them."""

import codecs
import csv
import io
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from typing import Literal

import orjson

from dd_harness.base.clock import stamp
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing
from dd_harness.ledger.erasure import deed
from dd_harness.ledger.kinds import EXPORT, ExportBody
from dd_harness.ledger.store import Query, Store
from dd_harness.ledger.view import OVERSEERS
from dd_sdk.documents import Json

MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv; charset=utf-8"}
COLUMNS = (
    *("invocation_id", "started", "updated", "agent_id", "state", "status", "problem"),
    *("principal_id", "principal_name", "task_id", "context_id", "parent", "erased"),
    *("statement", "cited", "input", "payload", "reply", "receipt"),
)

_FORMULA_SIGNS = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\uff0b\uff0d\uff20")


class Export(listing.Filters):
    """Which runs, and in what form."""

    format: Literal["jsonl", "csv"] = "jsonl"


async def export(
    store: Store, wanted: Export, who: Principal, *, every_tenant: bool = False
) -> AsyncIterator[bytes]:
    """Record the export, and give its lines: what `who` may see of runs begun by now."""
    viewer = None if every_tenant else who
    query = listing.query_for(store.keys, viewer, wanted, who.tenant)
    query = replace(query, until=min(filter(None, (query.until, stamp()))))
    # The query holds pseudonyms where the filters name people.
    chosen = {name: value for name, value in vars(query).items() if value is not None}
    (facts, body), count = deed(store, who), await store.count(query)
    said: ExportBody = {**body, "format": wanted.format, "chosen": chosen}
    await store.append(EXPORT.draft({**facts, "count": count}, said))
    return _lines(store, viewer, query, wanted.format)


async def _lines(
    store: Store, viewer: Principal | None, query: Query, form: str
) -> AsyncIterator[bytes]:
    if form == "csv":
        yield codecs.BOM_UTF8 + csv_line(COLUMNS)  # without the mark, Excel misreads UTF-8
    # What a failed run cited was withheld, and a match would give it away.
    hide_failed = query.tag and viewer and not viewer.roles & OVERSEERS
    async for row in listing.rows(store, query, order="oldest", at_once=50):
        if hide_failed and row.status == "failed":
            continue
        if viewer is None and await listing.is_trial(store, row):
            continue
        seen = await listing.find(store, viewer, row.id)
        run = listing.detail(seen) | {"status": row.status, "problem": row.problem}
        run["acting_for"] = seen.acting_for
        yield csv_line(_cells(run)) if form == "csv" else orjson.dumps(run) + b"\n"


def _cells(run: Json) -> list[object]:
    envelope, who = run["envelope"] or {}, run["acting_for"] or {}
    flat = run | {
        "principal_id": who.get("principal_id"),
        "principal_name": who.get("name"),
        "statement": envelope.get("outcome", {}).get("statement"),
        "cited": [item["source_id"] for item in envelope.get("evidence", ())] or None,
        "input": (run["request"] or {}).get("input"),
        "payload": envelope.get("payload"),
    }
    return [flat[column] for column in COLUMNS]


def csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_as_text, cells))
    return line.getvalue().encode()


def _as_text(cell: object) -> str:
    """An apostrophe before whatever a spreadsheet might take for a formula."""
    if not isinstance(cell, str):
        return "" if cell is None else orjson.dumps(cell).decode()
    risky = cell.lstrip().startswith(_FORMULA_SIGNS) or not cell[:1].isprintable()
    return f"'{cell}" if risky else cell
