"""`dd-harness project`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import orjson
import typer

from dd_harness.cli import project_text
from dd_harness.cli.project_access import access
from dd_harness.cli.shared import AsJson, Config, Url, plain, print_json, print_table
from dd_harness.errors import HarnessError
from dd_harness.projects import shapes
from dd_harness.projects.inventory import Item, in_parts, in_units
from dd_harness.runs.listing import Paging
from dd_harness.sources.pins import Reading
from dd_harness.transport.operations import validated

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
    made = access(url, config).create(validated(shapes.NewProject, {"title": title}))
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

    from dd_harness.projects.folders import scan

    told = {"sheet": sheet, "delimiter": delimiter, "encoding": encoding, "last_row": last_row}
    reading = validated(Reading, told | {"key": key, "quotes": quotes})
    is_folder = _is_folder(path)
    if exclude and not is_folder:
        raise HarnessError("--exclude is for a folder", "take the rows out of the file")
    about = {"name": name or plain(path.resolve().name) or "/", "replace": replace}
    about["origin"] = "folder" if is_folder else "list"
    validated(shapes.NewInventory, about)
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
            projects.add_part(project, shapes.NewPart(files=part))["sha256"]
            for part in in_parts(watched(items))
        ]
    added = projects.add_inventory(
        project, validated(shapes.NewInventory, about | {"parts": parts})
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
    event = access(url, config).describe(project, validated(shapes.NewFields, {"fields": given}))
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
    choice = validated(shapes.RepositoryChoice, {"re3data": re3data})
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
    history = access(url, config).history(project, validated(shapes.KeptHead, {"head": head}))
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
    from dd_harness.projects.lists import read_list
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
