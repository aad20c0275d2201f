"""`dd-harness project`, on the deployment's own files or through a server."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer
from pydantic import BaseModel

from dd_harness.base.errors import HarnessError
from dd_harness.cli.access import Access, path_of
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Cursor,
    Limit,
    counted,
    one_line,
    plain,
    print_json,
    print_page,
    print_result,
    print_table,
    progress_bar,
    warn,
    when,
)
from dd_harness.cli.source import opened
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.ledger.listing import Paging
from dd_harness.projects import service
from dd_harness.projects.inventory import Item, in_parts, in_units
from dd_harness.projects.log import Broken
from dd_harness.projects.service import NoProject
from dd_harness.settings import open_projects
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import Reading
from dd_harness.transport.rest.operations import validated
from dd_sdk.documents import Json


class _Projects:
    """Through `--url`, or else in the projects' own folder or database, beside any server."""

    def __init__(self, at: Access) -> None:
        self._at = at

    def create(self, asked: service.NewProject) -> Json:
        return self._post("/projects", asked, lambda: self._kept.create(self._me, asked))

    def page(self, paging: Paging) -> Json:
        return self._get("/projects", paging, lambda: self._kept.page(self._me, paging))

    def describe(self, id: str, asked: service.NewFields) -> Json:
        def here() -> Json:
            needed = "licence" in asked.fields and self._at.settings.sources
            with opened(self._at.settings) if needed else nullcontext(Sources()) as sources:
                return self._kept.describe(self._me, id, asked, sources)

        return self._post(_path(id, "fields"), asked, here)

    def add_part(self, id: str, asked: service.NewPart) -> Json:
        return self._post(
            _path(id, "parts"), asked, lambda: self._kept.add_part(self._me, id, asked)
        )

    def part(self, id: str, digest: str) -> Json:
        return self._get(
            _path(id, "parts", digest), None, lambda: self._kept.part(self._me, id, digest)
        )

    def add_inventory(self, id: str, asked: service.NewInventory) -> Json:
        return self._post(
            _path(id, "inventories"), asked, lambda: self._kept.add_inventory(self._me, id, asked)
        )

    def choose_repository(self, id: str, asked: service.RepositoryChoice) -> Json:
        def here() -> Json:
            kept, sets = self._kept, self._at.settings.path("repositories_dir")
            with opened(self._at.settings) as sources:
                return kept.choose_repository(self._me, id, asked, sources, sets)

        return self._post(_path(id, "repository"), asked, here)

    def show(self, id: str) -> Json:
        return self._get(_path(id), None, lambda: self._with_runs(self._kept.show, id))

    def history(self, id: str, head: service.KeptHead) -> Json:
        """Every event, and what the last page found, which covers them all."""
        page = self._events(id, head)
        while cursor := page.pop("next", None):
            more = self._events(id, head.model_copy(update={"cursor": cursor}))
            page = more | {"events": page["events"] + more["events"]}
        return page

    def _events(self, id: str, head: service.KeptHead) -> Json:
        try:
            return self._get(
                _path(id, "events"), head, lambda: self._with_runs(self._kept.history, id, head)
            )
        except Broken as broken:
            return {
                "verified": False,
                "findings": [broken.finding],
                "events": [],
                "runs_checked": 0,
            }

    def _get(self, path: str, query: BaseModel | None, here: Callable[[], Json]) -> Json:
        server = self._at.named
        return dict(server.get(path, query.model_dump() if query else None)) if server else here()

    def _post(self, path: str, body: BaseModel, here: Callable[[], Json]) -> Json:
        server = self._at.named
        return dict(server.post(path, body.model_dump(exclude_defaults=True))) if server else here()

    def _with_runs(self, work: Callable[..., Coroutine[Any, Any, Json]], *given: object) -> Json:
        try:
            return self._at.read_if_any(partial(work, self._me, *given))
        except NoProject as error:
            raise Broken(error.damage) if error.damage else error from None

    @cached_property
    def _kept(self) -> service.Projects:
        return open_projects(self._at.settings)

    @cached_property
    def _me(self) -> Principal:
        at, settings = self._at, self._at.settings
        who = asyncio.run(at.signed_in()) if settings.oidc_issuer else at.operator()
        return Profile.load(settings.profile).with_roles(who) if settings.profile else who


def _path(project: str, *rest: str) -> str:
    if not project.strip("./ "):
        raise NoProject(project)
    return path_of("projects", project, *rest)


Project = Annotated[str, typer.Argument(metavar="PROJECT", help="The project's id.")]
_LIST = "Where a list of files leaves a doubt"

app = Commands()
commands = app.group("project")


@commands.command()
def create(
    at: Access,
    title: Annotated[str, typer.Argument(help="The dataset's title.")],
    as_json: AsJson = False,
) -> None:
    """Begin a project of your own, and print its id."""
    made = _Projects(at).create(validated(service.NewProject, {"title": title}))
    print_result(made, as_json, [made["id"]])


@commands.command("list")
def list_projects(
    at: Access, limit: Limit = 50, cursor: Cursor = None, as_json: AsJson = False
) -> None:
    """List your projects or, for a steward or an auditor, your tenant's. Newest first."""
    page = _Projects(at).page(validated(Paging, {"limit": limit, "cursor": cursor}))
    print_page(
        page, as_json, "there are no projects", ("PROJECT", "CREATED (UTC)", "BY", "TITLE"), _row
    )


@commands.command("add-inventory")
def add_inventory(
    at: Access,
    project: Project,
    path: Annotated[
        Path, typer.Argument(help="A folder, or a list of files: CSV, TSV, xlsx, JSON or JSONL.")
    ],
    name: Annotated[
        str | None, typer.Option(help="It replaces an inventory of this name. Default: PATH's.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace every other.")] = False,
    exclude: Annotated[
        list[str] | None, typer.Option(help="Pass over a folder's names or paths like '*.tmp'.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(rich_help_panel=_LIST)] = None,
    delimiter: Annotated[str | None, typer.Option(rich_help_panel=_LIST)] = None,
    quotes: Annotated[str | None, typer.Option(rich_help_panel=_LIST)] = None,
    encoding: Annotated[str | None, typer.Option(rich_help_panel=_LIST)] = None,
    last_row: Annotated[int | None, typer.Option(rich_help_panel=_LIST)] = None,
    key: Annotated[str | None, typer.Option(rich_help_panel=_LIST)] = None,
    as_json: AsJson = False,
) -> None:
    """Record each file's path, size, SHA-256, media type and columns. The files stay put."""
    from dd_harness.projects.inventory import scan

    told = {"sheet": sheet, "delimiter": delimiter, "encoding": encoding, "last_row": last_row}
    reading = validated(Reading, told | {"key": key, "quotes": quotes})
    is_folder = _is_folder(path)
    if exclude and not is_folder:
        raise HarnessError("--exclude is for a folder", "take the rows out of the file")
    about = {"name": name or plain(path.resolve().name) or "/", "replace": replace}
    about["origin"] = "folder" if is_folder else "list"
    validated(service.NewInventory, about)
    projects = _Projects(at)
    before = projects.show(project)["inventories"]  # a wrong id should not wait for a long scan

    with progress_bar() as show:
        read = 0

        def advance(size: int) -> None:
            nonlocal read
            show("MB read", (read := read + size) // 10**6, None)

        def watched(items: Iterator[Item]) -> Iterator[Item]:
            for count, item in enumerate(items, 1):
                show("files", count, None)
                if is_folder and (remark := item.unread or item.note):
                    warn(one_line(f"{item.path}: {remark}"))
                yield item

        items = scan(path, exclude or (), advance) if is_folder else _listed(path, reading)
        parts = [
            projects.add_part(project, service.NewPart(files=part))["sha256"]
            for part in in_parts(watched(items))
        ]
    added = projects.add_inventory(
        project, validated(service.NewInventory, about | {"parts": parts})
    )
    gone = [each for each in before if replace or each["name"] == about["name"]]
    lines = [*inventory_lines(added["data"]), *(("replaces", _inventory(each)) for each in gone)]
    print_result(added, as_json, _in_columns(lines))


@commands.command()
def files(at: Access, project: Project, as_json: AsJson = False) -> None:
    """List what the inventories hold. With --json, as JSONL, which add-inventory reads."""
    projects = _Projects(at)
    for inventory in projects.show(project)["inventories"]:
        for part in inventory["parts"]:
            for item in projects.part(project, part)["files"]:
                if as_json:
                    sys.stdout.buffer.write(orjson.dumps(item) + b"\n")
                else:
                    size = in_units(item["size"]) if "size" in item else "-"
                    kind, digest = item.get("media_type") or item["unread"], item.get("sha256", "-")
                    print(one_line(f"{digest:12.12}  {size:>9}  {kind:24}  {item['path']}"))


@commands.command()
def describe(
    at: Access,
    project: Project,
    fields: Annotated[
        list[str],
        typer.Argument(metavar="FIELD=VALUE...", help="Repeat a field for a list. FIELD= clears."),
    ],
    as_json: AsJson = False,
) -> None:
    """Record fields, such as creator="Lovelace, Ada" publication_year=2026 licence=CC0-1.0."""
    given: dict[str, list[str]] = {}
    for pair in fields:
        name, equals, value = pair.partition("=")
        if not equals:
            raise HarnessError(f"{pair[:60]!r} has no =", 'write FIELD="a value", in quotes')
        given.setdefault(name, []).append(value)
    event = _Projects(at).describe(project, validated(service.NewFields, {"fields": given}))
    print_result(event, as_json, _in_columns(field_lines(event["data"]["fields"])))


@commands.command("choose-repository")
def choose_repository(
    at: Access,
    project: Project,
    re3data: Annotated[str, typer.Option("--re3data", help="Its id, such as r3d100010468.")],
    as_json: AsJson = False,
) -> None:
    """Choose where to deposit, and record what that repository requires."""
    choice = validated(service.RepositoryChoice, {"re3data": re3data})
    event = _Projects(at).choose_repository(project, choice)
    print_result(event, as_json, _in_columns(_repository_lines(event["data"])))


@commands.command()
def show(at: Access, project: Project, as_json: AsJson = False) -> None:
    """Show a project, what is still missing for deposit, and its runs."""
    shown = _Projects(at).show(project)
    if as_json:
        print_json(shown)
    else:
        _print_project(shown)


@commands.command()
def events(
    at: Access,
    project: Project,
    head: Annotated[
        str | None, typer.Option(help="A head that you kept, which the chain must still hold.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List who did what and when, and verify the chain and its blobs. Exits 1 on a finding."""
    history = _Projects(at).history(project, validated(service.KeptHead, {"head": head}))
    if as_json:
        print_json(history)
    else:
        _print_history(history)
    raise typer.Exit(int(not history["verified"]))


def _is_folder(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        raise HarnessError(f"{plain(path)} cannot be read ({error.strerror})") from None
    if not (path.is_dir() or path.is_file()):
        raise HarnessError(f"{plain(path)} is a pipe or a device", "save it as a file first")
    return path.is_dir()


def _listed(path: Path, reading: Reading) -> Iterator[Item]:
    from dd_harness.projects.inventory import read_list
    from dd_harness.sources.decoding import SavedFile
    from dd_harness.sources.tabular import Layout

    file = SavedFile(path, plain(path), reading.encoding)
    layout = Layout(
        delimiter=reading.delimiter,
        sheet=reading.sheet,
        last_row=reading.last_row,
        quotes=reading.quotes,
    )
    yield from read_list(file, layout, reading.key)
    for note in dict.fromkeys(file.notes):
        warn(f"note: {note}")


def _in_columns(lines: Iterable[tuple[str, str]]) -> Iterator[str]:
    return (one_line(f"{label:17} {text}") for label, text in lines)


def _row(project: Json) -> tuple[str, ...]:
    by, title = project["owner"]["name"], one_line(project["title"])
    return project["id"], when(project["created"]), by, title


def _inventory(data: Json) -> str:
    unread = f", {data['unread']:,} not read" if data["unread"] else ""
    return f"{data['name']}: {counted(data['files'], 'file')}, {in_units(data['bytes'])}{unread}"


def inventory_lines(data: Json) -> Iterator[tuple[str, str]]:
    yield "inventory", _inventory(data)
    yield "  media types", ", ".join(f"{n:,} {kind}" for kind, n in data["media_types"].items())
    for table in data["first_tables"]:
        yield "  table", f"{table['path']}: {', '.join(table['columns'])}"
    if more := data["tables"] - len(data["first_tables"]):
        yield "  table", f"and {more:,} more"
    for item in data["first_unread"]:
        yield "  not read", f"{item['path']} {item['unread']}"


def field_lines(fields: Json) -> Iterator[tuple[str, str]]:
    return ((name, "; ".join(values) or "(cleared)") for name, values in fields.items())


def _repository_lines(data: Json) -> Iterator[tuple[str, str]]:
    yield "repository", f"{data['name']} ({data['re3data']} in {data['snapshot_ref']})"
    yield "  requirements", data["requirements"]
    for name, digest in data["sets"].items():
        yield "  set", f"{digest[:12]} {name}"


def _project_lines(shown: Json) -> Iterator[tuple[str, str]]:
    yield "project", shown["id"]
    yield "created", f"{when(shown['created'])} UTC by {shown['owner']['name']}"
    yield from field_lines(shown["fields"])
    for each in shown["inventories"]:
        yield from inventory_lines(each)
    if shown["repository"]:
        yield from _repository_lines(shown["repository"])
    yield "ready to deposit", "yes" if shown["ready"] else "no"


def _print_project(shown: Json) -> None:
    print(*_in_columns(_project_lines(shown)), sep="\n")
    if shown["missing"]:
        print()
        print_table(("MISSING", "KIND", "NAME", "WHY"), map(_gap, shown["missing"]))
    if shown["runs"]:
        print()
        print_table(("RUN", "STARTED (UTC)", "AGENT", "STATE"), map(_run, shown["runs"]))
    if older := shown["run_count"] - len(shown["runs"]):
        print(f"and {counted(older, 'older run')}")


def _print_history(history: Json) -> None:
    events = history["events"]
    if events:
        rows = ((e["seq"], when(e["at"]), e["by"]["name"], e["kind"], _what(e)) for e in events)
        print_table(("#", "WHEN (UTC)", "WHO", "EVENT", "WHAT"), rows)
        print()
    for finding in history["findings"]:
        print(one_line(f"✗ {finding}"))
    if history["verified"]:
        blobs = counted(len({blob for event in events for blob in event["blobs"]}), "blob")
        runs = counted(history["runs_checked"], "run")
        print(f"✓ {counted(len(events), 'event')} and {blobs} hold, and agree with {runs}")
        print(one_line(f"head {events[-1]['hash']}"))


def _what(event: Json) -> str:
    data = event["data"]
    if event["kind"] == "inventory-added":
        return one_line(_inventory(data))
    if event["kind"] == "repository-chosen":
        return one_line(f"{data['name']} ({data['re3data']})")
    return one_line(data.get("title") or ", ".join(data.get("fields", ())))


def _gap(gap: Json) -> tuple[str, ...]:
    why = f"{gap['cause']}. {gap['note']}" if gap["note"] else gap["cause"]
    return gap["level"], gap["kind"], gap["name"], one_line(why)


def _run(run: Json) -> tuple[str, ...]:
    state = run["problem"] or (run["status"] if run["state"] == "completed" else run["state"])
    return run["invocation_id"], when(run["started"]), run["agent_id"], state
