"""`dd-harness project`, on the deployment's own files or through a server."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import orjson
import typer
from pydantic import BaseModel

from dd_harness.base.errors import HarnessError
from dd_harness.cli import local, project_text
from dd_harness.cli.api_client import Remote
from dd_harness.cli.shared import AsJson, Config, Url, plain, print_json, print_table, settings_from
from dd_harness.cli.source_import import cache_of
from dd_harness.domain.profile import Profile
from dd_harness.ledger.listing import Paging
from dd_harness.ledger.store import Reader
from dd_harness.projects import service
from dd_harness.projects.inventory import Item, in_parts, in_units
from dd_harness.projects.log import Broken
from dd_harness.projects.service import NoProject
from dd_harness.settings import Settings, open_projects
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import Reading
from dd_harness.transport.rest.operations import validated
from dd_sdk.documents import Json


def access(url: str | None, config: Path | None) -> "Local | Served":
    return Served(Remote(url)) if url else Local(settings_from(config))


class Local:
    """Needs no lock on the ledger, so it works beside a running server."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._projects = open_projects(settings)
        who = asyncio.run(local.signed_in(settings)) if settings.oidc_issuer else None
        who = who or local.operator(settings)
        self._me = Profile.load(settings.profile).with_roles(who) if settings.profile else who

    def create(self, asked: service.NewProject) -> Json:
        return self._projects.create(self._me, asked)

    def page(self, paging: Paging) -> Json:
        return self._projects.page(self._me, paging)

    def describe(self, project: str, asked: service.NewFields) -> Json:
        sources = Sources()
        with cache_of(self._settings) as cache:
            if "licence" in asked.fields and self._settings.sources:
                sources = Sources.load(self._settings.sources, cache)
            return self._projects.describe(self._me, project, asked, sources)

    def add_part(self, project: str, asked: service.NewPart) -> Json:
        return self._projects.add_part(self._me, project, asked)

    def part(self, project: str, digest: str) -> Json:
        return self._projects.part(self._me, project, digest)

    def add_inventory(self, project: str, asked: service.NewInventory) -> Json:
        return self._projects.add_inventory(self._me, project, asked)

    def choose_repository(self, project: str, asked: service.RepositoryChoice) -> Json:
        sets = self._settings.path("repositories_dir")
        with cache_of(self._settings) as cache:
            sources = Sources.load(self._settings.path("sources"), cache)
            return self._projects.choose_repository(self._me, project, asked, sources, sets)

    def show(self, project: str) -> Json:
        return self._with_ledger(lambda runs: self._projects.show(self._me, project, runs))

    def history(self, project: str, kept: service.KeptHead) -> Json:
        try:
            return self._with_ledger(lambda r: self._projects.history(self._me, project, kept, r))
        except Broken as broken:
            return {
                "verified": False,
                "findings": [broken.finding],
                "events": [],
                "runs_checked": 0,
            }

    def _with_ledger(self, work: Callable[[Reader | None], Awaitable[Json]]) -> Json:
        async def without() -> Json:
            return await work(None)

        settings = self._settings
        try:
            if local.is_at_hand(settings):
                return local.reading(settings, work)
            return asyncio.run(without())
        except NoProject as error:
            raise Broken(error.damage) if error.damage else error from None


class Served:
    def __init__(self, server: Remote) -> None:
        self._server = server

    def create(self, asked: service.NewProject) -> Json:
        return self._post("/projects", asked)

    def page(self, paging: Paging) -> Json:
        return self._get("/projects", paging)

    def describe(self, project: str, asked: service.NewFields) -> Json:
        return self._post(f"{_path(project)}/fields", asked)

    def add_part(self, project: str, asked: service.NewPart) -> Json:
        return self._post(f"{_path(project)}/parts", asked)

    def part(self, project: str, digest: str) -> Json:
        return self._get(f"{_path(project)}/parts/{digest}")

    def add_inventory(self, project: str, asked: service.NewInventory) -> Json:
        return self._post(f"{_path(project)}/inventories", asked)

    def choose_repository(self, project: str, asked: service.RepositoryChoice) -> Json:
        return self._post(f"{_path(project)}/repository", asked)

    def show(self, project: str) -> Json:
        return self._get(_path(project))

    def history(self, project: str, kept: service.KeptHead) -> Json:
        return self._get(f"{_path(project)}/events", kept)

    def _get(self, path: str, query: BaseModel | None = None) -> Json:
        return dict(self._server.get(path, query.model_dump() if query else None))

    def _post(self, path: str, body: BaseModel) -> Json:
        return dict(self._server.post(path, body.model_dump(exclude_defaults=True)))


def _path(project: str) -> str:
    if not project.strip("./"):  # an unset variable, say, which would name another route
        raise NoProject(project)
    return f"/projects/{quote(project, safe='', errors='replace')}"


Project = Annotated[str, typer.Argument(metavar="PROJECT", help="The project's id.")]
_LIST = "For an inventory file, where it is not found unaided"

commands = typer.Typer(help="Keep the record of a dataset's way to deposit.", no_args_is_help=True)
app = typer.Typer()
app.add_typer(commands, name="project")


@commands.command()
def create(
    title: Annotated[str, typer.Argument(help="The dataset's title.")],
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Begin a project of your own, and print its id."""
    made = access(url, config).create(validated(service.NewProject, {"title": title}))
    if as_json:
        print_json(made)
    else:
        print(plain(made["id"]))


@commands.command("list")
def list_projects(
    limit: Annotated[int, typer.Option(help="How many to show, up to 200.")] = 50,
    cursor: Annotated[str | None, typer.Option(help="Go on where a list ended.")] = None,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List your projects or, for a steward or an auditor, your tenant's. Newest first."""
    page = access(url, config).page(validated(Paging, {"limit": limit, "cursor": cursor}))
    if as_json:
        print_json(page)
    elif page["items"]:
        rows = map(project_text.row, page["items"])
        print_table(("PROJECT", "CREATED (UTC)", "BY", "TITLE"), rows)
        if page["next"]:
            print(f"there are more: add --cursor {plain(page['next'])}", file=sys.stderr)
    else:
        print("there are no projects", file=sys.stderr)


@commands.command("add-inventory")
def add_inventory(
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
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Record each file's path, size, SHA-256, media type and columns. The files stay put."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, SpinnerColumn, TimeElapsedColumn

    from dd_harness.projects.inventory import scan

    told = {"sheet": sheet, "delimiter": delimiter, "encoding": encoding, "last_row": last_row}
    reading = validated(Reading, told | {"key": key, "quotes": quotes})
    is_folder = _is_folder(path)
    if exclude and not is_folder:
        raise HarnessError("--exclude is for a folder", "take the rows out of the file")
    about = {"name": name or plain(path.resolve().name) or "/", "replace": replace}
    about["origin"] = "folder" if is_folder else "list"
    validated(service.NewInventory, about)
    projects = access(url, config)
    before = projects.show(project)["inventories"]  # a wrong id should not wait for a long scan

    console = Console(stderr=True)
    columns = SpinnerColumn(), "{task.description}", DownloadColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("0 files", total=None)

        def watched(items: Iterator[Item]) -> Iterator[Item]:
            for count, item in enumerate(items, 1):
                bar.update(task, description=f"{count:,} files")
                if is_folder and (remark := item.unread or item.note):
                    print(project_text.line(f"{item.path}: {remark}"), file=sys.stderr)
                yield item

        if is_folder:
            items = scan(path, exclude or (), lambda size: bar.advance(task, size))
        else:
            items = _listed(path, reading)
        parts = [
            projects.add_part(project, service.NewPart(files=part))["sha256"]
            for part in in_parts(watched(items))
        ]
    added = projects.add_inventory(
        project, validated(service.NewInventory, about | {"parts": parts})
    )
    if as_json:
        print_json(added)
    else:
        gone = [each for each in before if replace or each["name"] == about["name"]]
        replaced = [("replaces", project_text.inventory(each)) for each in gone]
        project_text.show_lines([*project_text.inventory_lines(added["data"]), *replaced])


@commands.command()
def files(
    project: Project, url: Url = None, as_json: AsJson = False, config: Config = None
) -> None:
    """List what the inventories hold. With --json, as JSONL, which add-inventory reads."""
    projects = access(url, config)
    for inventory in projects.show(project)["inventories"]:
        for part in inventory["parts"]:
            for item in projects.part(project, part)["files"]:
                if as_json:
                    sys.stdout.buffer.write(orjson.dumps(item) + b"\n")
                else:
                    size = in_units(item["size"]) if "size" in item else "-"
                    kind, digest = item.get("media_type") or item["unread"], item.get("sha256", "-")
                    print(
                        project_text.line(f"{digest:12.12}  {size:>9}  {kind:24}  {item['path']}")
                    )


@commands.command()
def describe(
    project: Project,
    fields: Annotated[
        list[str],
        typer.Argument(metavar="FIELD=VALUE...", help="Repeat a field for a list. FIELD= clears."),
    ],
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Record fields, such as creator="Lovelace, Ada" publication_year=2026 licence=CC0-1.0."""
    given: dict[str, list[str]] = {}
    for pair in fields:
        name, equals, value = pair.partition("=")
        if not equals:
            raise HarnessError(f"{pair[:60]!r} has no =", 'write FIELD="a value", in quotes')
        given.setdefault(name, []).append(value)
    event = access(url, config).describe(project, validated(service.NewFields, {"fields": given}))
    if as_json:
        print_json(event)
    else:
        project_text.show_lines(project_text.field_lines(event["data"]["fields"]))


@commands.command("choose-repository")
def choose_repository(
    project: Project,
    re3data: Annotated[str, typer.Option("--re3data", help="Its id, such as r3d100010468.")],
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Choose where to deposit, and record what that repository requires."""
    choice = validated(service.RepositoryChoice, {"re3data": re3data})
    event = access(url, config).choose_repository(project, choice)
    if as_json:
        print_json(event)
    else:
        project_text.show_lines(project_text.repository_lines(event["data"]))


@commands.command()
def show(project: Project, url: Url = None, as_json: AsJson = False, config: Config = None) -> None:
    """Show a project, what is still missing for deposit, and its runs."""
    shown = access(url, config).show(project)
    if as_json:
        print_json(shown)
    else:
        project_text.show_project(shown)


@commands.command()
def events(
    project: Project,
    head: Annotated[
        str | None, typer.Option(help="A head that you kept, which the chain must still hold.")
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List who did what and when, and verify the chain and its blobs. Exits 1 on a finding."""
    history = access(url, config).history(project, validated(service.KeptHead, {"head": head}))
    if as_json:
        print_json(history)
    else:
        project_text.show_history(history)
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
        print(plain(f"note: {note}"), file=sys.stderr)
