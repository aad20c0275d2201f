"""How two versions of a source differ, and which runs cited the records that do."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Literal

from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query, Reader
from dd_harness.ledger.view import citing
from dd_harness.sources.table import Pinned, Source
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

Kind = Literal["added", "removed", "changed"]


@dataclass(frozen=True)
class Change:
    source_id: str
    old: Pinned | None
    new: Pinned | None

    @property
    def kind(self) -> Kind:
        return "added" if self.old is None else "removed" if self.new is None else "changed"

    @property
    def fields(self) -> list[str]:
        """The fields in which a changed record differs."""
        if self.old is None or self.new is None:
            return []
        old, new = ({(k, canonical(v)) for k, v in p.content.items()} for p in (self.old, self.new))
        return sorted({name for name, _ in old ^ new})


def changes(old: Source, new: Source) -> Iterator[Change]:
    """In id order, from one pass over each table."""
    olds, news = old.records(), new.records()
    before, after = next(olds, None), next(news, None)
    while present := [record.source_id for record in (before, after) if record]:
        source_id = min(present)
        was = now = None
        if before and before.source_id == source_id:
            was, before = before, next(olds, None)
        if after and after.source_id == source_id:
            now, after = after, next(news, None)
        if was != now:
            yield Change(source_id, was, now)


async def citing_runs(ledger: Reader, change: Change, source: Source) -> AsyncIterator[Json]:
    """The runs that cited the record as `source` holds it, oldest first.

    A run that has only the id to show (a plain agent's, or an erased one) is listed with no ref.
    """
    query, after = Query(tag=citing(ledger.keys, change.source_id)), None
    while rows := await ledger.runs(query, limit=500, after=after, order="oldest"):
        for row in rows:
            envelope = Record(await ledger.entries(row.id)).envelope
            run = {"invocation_id": row.id, "agent_id": row.agent, "started": row.started}
            if refs := _refs(envelope, change, source):
                yield run | {"status": row.status, "snapshot_ref": refs[0]}
        after = rows[-1]


def _refs(envelope: Json, change: Change, source: Source) -> list[str | None]:
    """Another version counts where the run's evidence shows the very same record."""
    checks = envelope.get("checks", {}).get("sources", [])
    named = [c.get("snapshot_ref") for c in checks if c.get("source_id") == change.source_id]
    if not named:
        return [None]
    held = change.old or change.new
    same = {
        item.get("snapshot_ref")
        for item in envelope.get("evidence") or ()
        if held and item.get("content_hash") == held.content_hash
    }
    return [ref for ref in named if ref in source.pin.snapshot_refs or ref in same]
