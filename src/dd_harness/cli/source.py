"""`dd-harness source`. No command here takes the ledger's lock."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import orjson
import typer

from dd_harness.cli import source_import
from dd_harness.cli.shared import AsJson, Config, plain, print_json, print_table, settings_from
from dd_harness.cli.source_import import cache_of, described
from dd_harness.clock import now
from dd_harness.settings import Settings, open_reader
from dd_harness.sources.changes import Change, changes, citing_runs
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import pin_named
from dd_harness.sources.table import MAX_HITS, Pinned, Source
from dd_harness.store.reading import LEDGER_DIR
from dd_sdk.documents import Json

app = typer.Typer()
group = typer.Typer(help="Import, pin, search and compare sources.", no_args_is_help=True)
group.add_typer(source_import.app)
app.add_typer(group, name="source")

Ref = Annotated[str, typer.Argument(help="A snapshot ref, such as spdx:3.29.")]

_KINDS = ("added", "removed", "changed")
_SHOWN_CHANGES = 50


@group.command("list")
def list_(as_json: AsJson = False, config: Config = None) -> None:
    """List the pinned sources, each checked against its hash."""
    settings = settings_from(config)
    with cache_of(settings) as cache:
        items = [_summary(source) for source in Sources.load(settings.path("sources"), cache)]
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
                *(item["licence"], item["scope"], item["sha256"][:12], item["origin"]),
            )
            for item in items
        )
        print_table(("Ref", "Records", "Date", "Licence", "Scope", "SHA-256", "Origin"), rows)


@group.command()
def show(
    ref: Ref,
    source_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A record's id.")] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Show a source's pin, or one of its records. Exit 1 if there is no such record."""
    with _opened(settings_from(config), ref) as (source,):
        record = None if source_id is None else source.get(source_id)
        if source_id is not None and record is None:
            near = ", ".join(repr(hit.source_id) for hit in source.search(source_id, 3))
            hint = f"; a search finds {near}" if near else ""
            print(plain(f"{ref} holds no record {source_id!r}{hint}"), file=sys.stderr)
            raise typer.Exit(1)
        shown = _evidence(ref, record) if record else _summary(source)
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
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Search a source. Each hit has its version and hash, ready to cite."""
    with _opened(settings_from(config), ref) as (source,):
        hits = source.search(" ".join(words), limit)
    if as_json:
        print_json({"results": [_evidence(ref, hit) for hit in hits]})
        return
    for hit in hits:
        values = [v for k, v in hit.content.items() if k != source.pin.id_field and v]
        text = " ".join(" | ".join(v for v in values if isinstance(v, str)).split())
        cut = text if len(text) <= 160 else f"{text[:159]}…"
        print(plain(f"{hit.source_id}  {ref}  {hit.content_hash}\n    {cut}"))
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
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Show the records added, removed and changed, and the runs that cited them."""
    settings = settings_from(config)
    if limit is None:
        limit = sys.maxsize if as_json else _SHOWN_CHANGES
    with _opened(settings, old, new) as (before, after):
        report = {"old": old, "new": new} | asyncio.run(_compare(settings, before, after, limit))
    if as_json:
        print_json(report)
    else:
        _print_changes(report)


@contextmanager
def _opened(settings: Settings, *refs: str) -> Iterator[list[Source]]:
    path = settings.path("sources")
    for ref in refs:
        pin_named(path, ref)
    with cache_of(settings) as cache:
        sources = Sources.load(path, cache, refs)
        yield [source for ref in refs if (source := sources.get(ref))]


def _summary(source: Source) -> Json:
    return described(source.pin, source.size) | {"stale": source.staleness(now())}


def _evidence(ref: str, record: Pinned) -> Json:
    named = {"source_id": record.source_id, "snapshot_ref": ref}
    return named | {"content_hash": record.content_hash, "content": record.content}


async def _compare(settings: Settings, old: Source, new: Source, limit: int) -> Json:
    has_ledger = settings.runs and any((settings.runs / LEDGER_DIR).rglob("*.jsonl"))
    ledger = open_reader(settings) if has_ledger else None
    counts = dict.fromkeys(_KINDS, 0)
    listed: dict[str, list[Json]] = {kind: [] for kind in _KINDS}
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
    unchanged = old.size - counts["removed"] - counts["changed"]
    return {"counts": counts | {"unchanged": unchanged}, "ledger_read": bool(ledger), **listed}


def _entry(change: Change) -> Json:
    return {
        "source_id": change.source_id,
        "old_hash": change.old and change.old.content_hash,
        "new_hash": change.new and change.new.content_hash,
        "fields": change.fields,
    }


def _print_changes(report: Json) -> None:
    counts = ", ".join(f"{count:,} {kind}" for kind, count in report["counts"].items())
    print(plain(f"{report['old']} -> {report['new']}: {counts}"))
    cited = set()
    for kind in _KINDS:
        for entry in report[kind]:
            fields = f"  ({', '.join(entry['fields'])})" if entry["fields"] else ""
            print(plain(f"{kind:<8} {entry['source_id']}{fields}"))
            for run in entry["runs"]:
                cited.add(run["invocation_id"])
                about = f"{run['started'][:10]}  {run['agent_id']}  {run['status']}"
                version = run["snapshot_ref"] or "version not recorded"
                print(plain(f"           cited by {run['invocation_id']}  {about}  {version}"))
        if more := report["counts"][kind] - len(report[kind]):
            print(f"{kind:<8} and {more:,} more; --limit lists them")
    if report["ledger_read"]:
        print(f"Past runs that cited these records: {len(cited):,}")
    else:
        print("There is no ledger here, so no runs were looked for.")
