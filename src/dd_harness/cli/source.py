"""`dd-harness source`. No command here takes the ledger's lock."""

import sys
from typing import Annotated

import orjson
import typer

from dd_harness.cli import source_import
from dd_harness.cli.shared import AsJson, Config, Url, plain, print_json, print_table
from dd_harness.cli.source_access import KINDS, sources_at
from dd_harness.sources.table import MAX_HITS
from dd_sdk.documents import Json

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
