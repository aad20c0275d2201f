"""Where the `source` commands read: the deployment's files, or a server."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dd_harness.cli.ledger import is_at_hand
from dd_harness.cli.remote import Remote
from dd_harness.cli.shared import settings_from
from dd_harness.cli.source_import import cache_of, described
from dd_harness.cli.stewarding import path_of
from dd_harness.clock import now
from dd_harness.errors import HarnessError
from dd_harness.settings import Settings, open_reader
from dd_harness.sources.changes import Change, changes, citing_runs
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import pin_named
from dd_harness.sources.table import Pinned, Source
from dd_sdk.documents import Json

KINDS = ("added", "removed", "changed")


def sources_at(url: str | None, config: Path | None) -> "InFiles | OnServer":
    return OnServer(Remote(url)) if url else InFiles(settings_from(config))


class InFiles:
    no_runs = "There is no ledger here, so no runs were looked for."

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def summaries(self) -> list[Json]:
        with cache_of(self._settings) as cache:
            return [_summary(one) for one in Sources.load(self._settings.path("sources"), cache)]

    def summary(self, ref: str) -> Json:
        with self._opened(ref) as (source,):
            return _summary(source)

    def record(self, ref: str, source_id: str) -> Json | None:
        with self._opened(ref) as (source,):
            record = source.get(source_id)
        return _evidence(ref, record) if record else None

    def search(self, ref: str, words: str, limit: int) -> list[Json]:
        with self._opened(ref) as (source,):
            return [_evidence(ref, hit) for hit in source.search(words, limit)]

    def changes(self, old: str, new: str, limit: int) -> Json:
        with self._opened(old, new) as (before, after):
            return asyncio.run(_compare(self._settings, before, after, limit))

    @contextmanager
    def _opened(self, *refs: str) -> Iterator[list[Source]]:
        path = self._settings.path("sources")
        for ref in refs:
            pin_named(path, ref)
        with cache_of(self._settings) as cache:
            sources = Sources.load(path, cache, refs)
            yield [source for ref in refs if (source := sources.get(ref))]


class OnServer:
    """The sources in force there, as far as the caller may read them."""

    no_runs = "A server names no runs; `runs list --source ID` finds those that cited a record."

    def __init__(self, server: Remote) -> None:
        self._server = server

    def summaries(self) -> list[Json]:
        listed = self._server.get("/sources")["items"]
        return [{"snapshot_ref": one["snapshot_refs"][0], **one} for one in listed]

    def summary(self, ref: str) -> Json:
        for one in self.summaries():
            if ref in one["snapshot_refs"]:
                return one
        raise HarnessError(f"no source is pinned as {ref!r}", "see `source list`")

    def record(self, ref: str, source_id: str) -> Json | None:
        return next(iter(self._records(ref, {"source_id": source_id})), None) if source_id else None

    def search(self, ref: str, words: str, limit: int) -> list[Json]:
        return self._records(ref, {"q": words, "limit": limit}) if words else []

    def changes(self, old: str, new: str, limit: int) -> Json:
        size = self.summary(old)["records"]
        found = self._server.get(path_of("sources", new) + "/changes", {"against": old})
        listed: dict[str, list[Json]] = {kind: [] for kind in KINDS}
        for change in found["items"]:
            if len(of_its_kind := listed[change.pop("kind")]) < limit:
                of_its_kind.append(change | {"runs": []})
        counts = {kind: found["counts"].get(kind, 0) for kind in KINDS}
        return _report(counts, size, listed, ledger_read=False)

    def _records(self, ref: str, query: Json) -> list[Json]:
        found = self._server.get(path_of("sources", ref) + "/records", query)["items"]
        names = ("source_id", "snapshot_ref", "content_hash", "content")
        return [{name: record[name] for name in names} for record in found]


def _summary(source: Source) -> Json:
    return described(source.pin, source.size) | {"stale": source.staleness(now())}


def _evidence(ref: str, record: Pinned) -> Json:
    named = {"source_id": record.source_id, "snapshot_ref": ref}
    return named | {"content_hash": record.content_hash, "content": record.content}


async def _compare(settings: Settings, old: Source, new: Source, limit: int) -> Json:
    ledger = open_reader(settings) if is_at_hand(settings) else None
    counts = dict.fromkeys(KINDS, 0)
    listed: dict[str, list[Json]] = {kind: [] for kind in KINDS}
    try:
        for change in changes(old, new):
            counts[change.kind] += 1
            holder = old if change.old else new
            runs = [run async for run in citing_runs(ledger, change, holder)] if ledger else []
            if runs or counts[change.kind] <= limit:
                listed[change.kind].append(_entry(change) | {"runs": runs})
    finally:
        if ledger:
            await ledger.close()
    return _report(counts, old.size, listed, ledger_read=bool(ledger))


def _report(counts: dict[str, int], old_size: int, listed: Json, *, ledger_read: bool) -> Json:
    unchanged = old_size - counts["removed"] - counts["changed"]
    return {"counts": counts | {"unchanged": unchanged}, "ledger_read": ledger_read, **listed}


def _entry(change: Change) -> Json:
    return {
        "source_id": change.source_id,
        "old_hash": change.old and change.old.content_hash,
        "new_hash": change.new and change.new.content_hash,
        "fields": change.fields,
    }
