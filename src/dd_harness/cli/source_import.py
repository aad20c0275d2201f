"""`dd-harness source add` and `update`."""

import datetime
import shlex
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from dd_harness.base.clock import now
from dd_harness.base.errors import HarnessError
from dd_harness.cli.shared import AsJson, Config, plain, print_json, settings_from, spread
from dd_harness.settings import Settings
from dd_harness.sources.library import shown
from dd_harness.sources.pins import Format, Pin, Reading, pin_named
from dd_sdk.documents import Json

app = typer.Typer()


def _about(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(help=text, rich_help_panel="About the source")
    return option


def _reading(text: str, *names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        *names, help=text, rich_help_panel="Where the file leaves a doubt"
    )
    return option


File = Annotated[str, typer.Argument(help="A file, an archive, a folder or an HTTPS URL.")]
Ref = Annotated[str, typer.Option(help="The name of this version, such as spdx:3.29.")]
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
    format: Annotated[
        Format | None, _reading("The format, where the name does not say.", "--format")
    ] = None
    encoding: Annotated[str | None, _reading("Such as cp1250 or shift_jis.")] = None
    member: Annotated[
        str | None, _reading("The files to take from a zip or folder, such as *.xml.")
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


@app.command()
@spread
def add(
    file: File,
    ref: Ref,
    *,
    id_field: IdField = "id",
    pinning: Pinning,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Import a file, pin it, and add it to sources.yaml."""
    _import(settings_from(config), file, _keys(ref, id_field, pinning, {}), as_json)


@app.command()
@spread
def update(
    old: Annotated[str, typer.Argument(help="The ref of the version that is pinned.")],
    file: File,
    ref: Ref,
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
def cache_of(settings: Settings) -> Iterator[Path]:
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


def described(pin: Pin, records: int) -> Json:
    url = shown(pin.url) if pin.url else None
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
    from rich.console import Console
    from rich.progress import Progress, TaskID

    from dd_harness.sources.importing import import_source

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that scratch files are removed
    sources, console = settings.path("sources"), Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    steps: dict[str, TaskID] = {}

    def show(step: str, done: int, total: int) -> None:
        if step not in steps:
            steps[step] = bar.add_task(step, total=total)
        bar.update(steps[step], completed=done)

    with bar, cache_of(settings) as cache:
        imported = import_source(file, keys, sources, cache, show, inherited)
    pin, count = imported.pin, imported.records
    if as_json:
        print_json(described(pin, count) | {"new": imported.is_new, "notes": imported.notes})
        return
    for note in imported.notes:
        print(plain(f"note: {note}"), file=sys.stderr)
    records = f"{count:,} record{'s' * (count != 1)}"
    if not imported.is_new:
        print(plain(f"{keys['snapshot_refs'][0]} already pins the same {records}."))
        return
    print(plain(f"Pinned {records} as {pin.snapshot_refs[0]} in {sources}"))
    print(plain(f"  file    {pin.path}\n  sha256  {pin.sha256}"))
