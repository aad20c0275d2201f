"""`dd-harness source`, on the deployment's files or through a server. It takes no ledger lock."""

import datetime
import shlex
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import orjson
import typer

from dd_harness.audit.source_changes import Change, changes, citing_runs
from dd_harness.base.clock import now
from dd_harness.base.errors import HarnessError
from dd_harness.base.urls import without_query
from dd_harness.cli.access import Access, Remote, path_of
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Config,
    counted,
    plain,
    print_json,
    print_result,
    print_table,
    progress_bar,
    settings_from,
    warn,
)
from dd_harness.ledger.store import Reader
from dd_harness.settings import Settings
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import Format, Pin, Reading, pin_named
from dd_harness.sources.table import MAX_HITS, Pinned, Source
from dd_sdk.documents import Json

KINDS = ("added", "removed", "changed")


def _sources(at: Access) -> "InFiles | OnServer":
    return OnServer(at.named) if at.named else InFiles(at)


class InFiles:
    no_runs = "There is no ledger here, so no runs were looked for."

    def __init__(self, at: Access) -> None:
        self._at = at

    def summaries(self) -> list[Json]:
        with opened(self._at.settings) as sources:
            return [_summary(one) for one in sources]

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
            return self._at.read_if_any(lambda ledger: _compare(ledger, before, after, limit))

    @contextmanager
    def _opened(self, *refs: str) -> Iterator[list[Source]]:
        path = self._at.settings.path("sources")
        for ref in refs:
            pin_named(path, ref)
        with _cache_of(self._at.settings) as cache:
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
        found = self._server.get(path_of("sources", new, "changes"), {"against": old})
        listed: dict[str, list[Json]] = {kind: [] for kind in KINDS}
        for change in found["items"]:
            if len(of_its_kind := listed[change.pop("kind")]) < limit:
                of_its_kind.append(change | {"runs": []})
        counts = {kind: found["counts"].get(kind, 0) for kind in KINDS}
        return _report(counts, size, listed, ledger_read=False)

    def _records(self, ref: str, query: Json) -> list[Json]:
        found = self._server.get(path_of("sources", ref, "records"), query)["items"]
        names = ("source_id", "snapshot_ref", "content_hash", "content")
        return [{name: record[name] for name in names} for record in found]


def _summary(source: Source) -> Json:
    return _described(source.pin, source.size) | {"stale": source.staleness(now())}


def _evidence(ref: str, record: Pinned) -> Json:
    named = {"source_id": record.source_id, "snapshot_ref": ref}
    return named | {"content_hash": record.content_hash, "content": record.content}


async def _compare(ledger: Reader | None, old: Source, new: Source, limit: int) -> Json:
    counts = dict.fromkeys(KINDS, 0)
    listed: dict[str, list[Json]] = {kind: [] for kind in KINDS}
    for change in changes(old, new):
        counts[change.kind] += 1
        holder = old if change.old else new
        runs = [run async for run in citing_runs(ledger, change, holder)] if ledger else []
        if runs or counts[change.kind] <= limit:
            listed[change.kind].append(_entry(change) | {"runs": runs})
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


app = Commands()
group = app.group("source")

Ref = Annotated[str, typer.Argument(help="A snapshot ref, such as spdx:3.29.")]

_SHOWN_CHANGES = 50


@group.command("list")
def list_(at: Access, as_json: AsJson = False) -> None:
    """List the pinned sources, each checked against its hash."""
    items = _sources(at).summaries()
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
    at: Access,
    ref: Ref,
    source_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A record's id.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a source's pin, or one of its records. Exit 1 if there is no such record."""
    sources = _sources(at)
    shown = sources.summary(ref) if source_id is None else sources.record(ref, source_id)
    if shown is None:
        near = ", ".join(repr(hit["source_id"]) for hit in sources.search(ref, source_id or "", 3))
        hint = f"; a search finds {near}" if near else ""
        warn(f"{ref} holds no record {source_id!r}{hint}")
        raise typer.Exit(1)
    lines = [
        f"{k:<14}{v}"
        for k, v in shown.items()
        if v not in (None, []) and k not in ("snapshot_refs", "content")
    ]
    if content := shown.get("content"):
        lines.append(orjson.dumps(content, option=orjson.OPT_INDENT_2).decode())
    print_result(shown, as_json, lines)


@group.command()
def search(
    at: Access,
    ref: Ref,
    words: Annotated[list[str], typer.Argument(help="Any text.")],
    limit: Annotated[int, typer.Option(min=1, max=MAX_HITS, help="The most hits.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Search a source. Each hit has its version and hash, ready to cite."""
    hits = _sources(at).search(ref, " ".join(words), limit)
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
    at: Access,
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
) -> None:
    """Show the records added, removed and changed, and the runs that cited them."""
    if limit is None:
        limit = sys.maxsize if as_json else _SHOWN_CHANGES
    sources = _sources(at)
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


def _about(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="About the source")


def _reading(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Where the file leaves a doubt")


File = Annotated[str, typer.Argument(help="A file, an archive, a folder or an HTTPS URL.")]
NewRef = Annotated[str, typer.Option(help="The name of this version, such as spdx:3.29.")]
IdField = Annotated[str | None, typer.Option(help="The field or column that holds the ids.")]


@dataclass(frozen=True)
class Pinning:
    """Each option is named like its key in the pin."""

    origin: Annotated[
        str | None, _about("Where it came from. Default: the file's name or URL.")
    ] = None
    licence: Annotated[str | None, _about("The licence of the records.")] = None
    date: Annotated[str | None, _about("The day of the copy, like 2024-05-21. Default: today.")] = (
        None
    )
    max_age_days: Annotated[int | None, _about("The age after which `check` calls it stale.")] = (
        None
    )
    scope: Annotated[str | None, _about("A scope that callers must have.")] = None
    id_pattern: Annotated[
        str | None, _about("A regular expression that finds its ids in text.")
    ] = None
    identifiers: Annotated[
        list[str] | None,
        _about("Check answers for its doi, orcid, ror, isbn or url; or doi=FIELD. Repeatable."),
    ] = None
    format: Annotated[
        Format | None, _reading("The format, where the name does not say.", "--format")
    ] = None
    encoding: Annotated[str | None, _reading("Such as cp1250 or shift_jis.")] = None
    member: Annotated[
        str | None, _reading("The files to take from a zip or folder, such as *.xml.")
    ] = None
    exclude: Annotated[
        list[str] | None, _reading("Files or folders to leave out, such as *.png. Repeatable.")
    ] = None
    key: Annotated[
        str | None, _reading("The key or XML element of the records, such as data.items.")
    ] = None
    sheet: Annotated[str | None, _reading("The sheet of a workbook.")] = None
    delimiter: Annotated[str | None, _reading("One character, or the word tab.")] = None
    quotes: Annotated[
        str | None, _reading("syntax if quotes enclose cells, text if they belong to them.")
    ] = None
    header_row: Annotated[int | None, _reading("The row that names the columns.")] = None
    last_row: Annotated[int | None, _reading("The last row that is a record.")] = None
    keep_case: Annotated[bool | None, _reading("Keep capitals in column names.", "--keep-case")] = (
        None
    )
    id_from: Annotated[
        list[str] | None, _reading("Make ids of this field, or of the position (#). Repeatable.")
    ] = None


@group.command()
def add(
    file: File,
    ref: NewRef,
    *,
    id_field: IdField = "id",
    pinning: Pinning,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Import a file, pin it, and add it to sources.yaml."""
    _import(settings_from(config), file, _keys(ref, id_field, pinning, {}), as_json)


@group.command()
def update(
    old: Annotated[str, typer.Argument(help="The ref of the version that is pinned.")],
    file: File,
    ref: NewRef,
    *,
    id_field: IdField = None,
    pinning: Pinning,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Pin a new version beside an old one, with the old one's settings."""
    settings = settings_from(config)
    before = pin_named(settings.path("sources"), old)
    if ref in before.snapshot_refs:
        raise HarnessError(f"{ref!r} is the old version, which never changes", "give a new --ref")
    kept = before.model_dump(exclude={"path", "url", "sha256", "origin", "date"}, exclude_none=True)
    kept["read_as"].pop("last_row", None)  # it would silently cut a table that has grown
    unsaid = [name for name, value in asdict(pinning).items() if value is None]
    _import(settings, file, _keys(ref, id_field, pinning, kept), as_json, unsaid)
    if not as_json:
        print(plain(f"See what changed: dd-harness source diff {shlex.join([old, ref])}"))


@contextmanager
def _cache_of(settings: Settings) -> Iterator[Path]:
    """Where the server looks for tables. Without a runs directory they are not kept."""
    try:
        if settings.runs:
            yield settings.runs / "cache"
        else:
            with TemporaryDirectory() as folder:
                yield Path(folder)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise HarnessError(f"{error.filename} cannot be used ({error.strerror})") from None


@contextmanager
def opened(settings: Settings) -> Iterator[Sources]:
    with _cache_of(settings) as cache:
        yield Sources.load(settings.path("sources"), cache)


def _described(pin: Pin, records: int) -> Json:
    url = without_query(pin.url) if pin.url else None
    about = pin.model_dump(mode="json", exclude={"read_as"}) | {"url": url, "records": records}
    return {"snapshot_ref": pin.snapshot_refs[0], **about}


def _keys(ref: str, id_field: str | None, pinning: Pinning, kept: Json) -> Json:
    """The keys of the new pin."""
    options = asdict(pinning) | {"id_field": id_field}
    given = {name: value for name, value in options.items() if value not in (None, (), [])}
    if not ref.isprintable() or ref != ref.strip():
        raise HarnessError(f"the ref {ref!r} has white space around it, or a control character")
    try:
        day = datetime.date.fromisoformat(given.get("date", now().date().isoformat()))
    except ValueError:
        raise HarnessError(f"--date is {given['date']!r}", "write it like 2024-05-21") from None
    reading = kept.get("read_as", {}) | {k: given[k] for k in Reading.model_fields if k in given}
    keys = kept | {name: given[name] for name in Pin.model_fields if name in given}
    return keys | {"snapshot_refs": [ref], "date": day.isoformat(), "read_as": reading}


def _import(
    settings: Settings, file: str, keys: Json, as_json: bool, inherited: Collection[str] = ()
) -> None:
    from dd_harness.sources.importing import import_source

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that scratch files are removed
    sources = settings.path("sources")
    with progress_bar() as show, _cache_of(settings) as cache:
        imported = import_source(file, keys, sources, cache, show, inherited)
    pin, count = imported.pin, imported.records
    if as_json:
        print_json(_described(pin, count) | {"new": imported.is_new, "notes": imported.notes})
        return
    for note in imported.notes:
        warn(f"note: {note}")
    records = counted(count, "record")
    if not imported.is_new:
        print(plain(f"{keys['snapshot_refs'][0]} already pins the same {records}."))
        return
    print(plain(f"Pinned {records} as {pin.snapshot_refs[0]} in {sources}"))
    print(plain(f"  file    {pin.path}\n  sha256  {pin.sha256}"))
