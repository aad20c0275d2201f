"""`dd-harness source`, on the deployment's files or through a server. It takes no ledger lock."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import orjson
import typer

from dd_harness.audit.source_changes import Change, changes, citing_runs
from dd_harness.base.clock import now
from dd_harness.base.errors import HarnessError
from dd_harness.cli import source_import
from dd_harness.cli.api_client import Remote, path_of
from dd_harness.cli.local import is_at_hand
from dd_harness.cli.shared import AsJson, Config, Url, plain, print_json, print_table, settings_from
from dd_harness.cli.source_import import cache_of, described
from dd_harness.settings import Settings, open_reader
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import pin_named
from dd_harness.sources.table import MAX_HITS, Pinned, Source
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


app = typer.Typer()
group = typer.Typer(help="Import, pin, search and compare sources.", no_args_is_help=True)
group.add_typer(source_import.app)
app.add_typer(group, name="source")

Ref = Annotated[str, typer.Argument(help="A snapshot ref, such as spdx:3.29.")]

_SHOWN_CHANGES = 50


@group.command("list")
def list_(url: Url = None, as_json: AsJson = False, config: Config = None) -> None:
    """List the pinned sources, each checked against its hash."""
    items = sources_at(url, config).summaries()
    if as_json:
        print_json({"items": items})
    elif not items:
        print("No source is pinned. Add one: dd-harness source add FILE --ref REF --id-field NAME")
    else:
        rows = (
            (
                ", ".join(item["snapshot_refs"]),
                f"{item['records']:,}",
                f"{item['date']} (stale)" if item["stale"] else item["date"],
                *(item["licence"], item.get("scope"), item["sha256"][:12], item["origin"]),
            )
            for item in items
        )
        print_table(("Ref", "Records", "Date", "Licence", "Scope", "SHA-256", "Origin"), rows)


@group.command()
def show(
    ref: Ref,
    source_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A record's id.")] = None,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Show a source's pin, or one of its records. Exit 1 if there is no such record."""
    sources = sources_at(url, config)
    shown = sources.summary(ref) if source_id is None else sources.record(ref, source_id)
    if shown is None:
        near = ", ".join(repr(hit["source_id"]) for hit in sources.search(ref, source_id or "", 3))
        hint = f"; a search finds {near}" if near else ""
        print(plain(f"{ref} holds no record {source_id!r}{hint}"), file=sys.stderr)
        raise typer.Exit(1)
    if as_json:
        print_json(shown)
        return
    shown.pop("snapshot_refs", None)
    content = shown.pop("content", None)
    for name, value in shown.items():
        if value is not None:
            print(plain(f"{name:<14}{value}"))
    if content:
        print(plain(orjson.dumps(content, option=orjson.OPT_INDENT_2).decode()))


@group.command()
def search(
    ref: Ref,
    words: Annotated[list[str], typer.Argument(help="Any text.")],
    limit: Annotated[int, typer.Option(min=1, max=MAX_HITS, help="The most hits.")] = 10,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Search a source. Each hit has its version and hash, ready to cite."""
    hits = sources_at(url, config).search(ref, " ".join(words), limit)
    if as_json:
        print_json({"results": hits})
        return
    for hit in hits:
        values = [v for v in hit["content"].values() if v and v != hit["source_id"]]
        text = " ".join(" | ".join(v for v in values if isinstance(v, str)).split())
        cut = text if len(text) <= 160 else f"{text[:159]}…"
        print(plain(f"{hit['source_id']}  {ref}  {hit['content_hash']}\n    {cut}"))
    if not hits:
        print("Nothing matches.")


@group.command()
def diff(
    old: Ref,
    new: Ref,
    limit: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="The most records to list of each kind, beside those that a run cited. "
            f"Default: {_SHOWN_CHANGES}, or all with --json.",
        ),
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Show the records added, removed and changed, and the runs that cited them."""
    if limit is None:
        limit = sys.maxsize if as_json else _SHOWN_CHANGES
    sources = sources_at(url, config)
    report = {"old": old, "new": new} | sources.changes(old, new, limit)
    if as_json:
        print_json(report)
    else:
        _print_changes(report, sources.no_runs, limit)


def _print_changes(report: Json, no_runs: str, limit: int) -> None:
    counts = ", ".join(f"{count:,} {kind}" for kind, count in report["counts"].items())
    print(plain(f"{report['old']} -> {report['new']}: {counts}"))
    cited = set()
    for kind in KINDS:
        for entry in report[kind]:
            fields = f"  ({', '.join(entry['fields'])})" if entry["fields"] else ""
            print(plain(f"{kind:<8} {entry['source_id']}{fields}"))
            for run in entry["runs"]:
                cited.add(run["invocation_id"])
                about = f"{run['started'][:10]}  {run['agent_id']}  {run['status']}"
                version = run["snapshot_ref"] or "version not recorded"
                print(plain(f"           cited by {run['invocation_id']}  {about}  {version}"))
        if more := report["counts"][kind] - len(report[kind]):
            how = "; --limit lists them" if len(report[kind]) >= limit else " than a server lists"
            print(f"{kind:<8} and {more:,} more{how}")
    if report["ledger_read"]:
        print(f"Past runs that cited these records: {len(cited):,}")
    else:
        print(no_runs)
