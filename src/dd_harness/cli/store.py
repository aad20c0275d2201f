"""`dd-harness store`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.cli import local
from dd_harness.cli.api_client import Remote
from dd_harness.cli.shared import AsJson, Config, Url, plain, print_json, settings_from
from dd_harness.ledger.backends import InDatabase
from dd_harness.ledger.erasure import deed
from dd_harness.ledger.keys import required
from dd_harness.ledger.manifests import KEPT_DIR
from dd_harness.ledger.store import Store
from dd_harness.settings import Settings

commands = typer.Typer(help="The ledger's checkpoints, keys and storage.", no_args_is_help=True)
app = typer.Typer()
app.add_typer(commands, name="store")


@commands.command()
def checkpoint(url: Url = None, config: Config = None) -> None:
    """Print the current checkpoint. Keep it elsewhere, for `verify --checkpoint`."""
    if url:
        print(plain(Remote(url).get("/checkpoint")["checkpoint"]))
        return
    place = settings_from(config).ledger
    with place.source() as source:
        if absence := source.absence():
            raise HarnessError(*absence)
        try:
            token = source.checkpoint()
        except OSError as error:
            cause = f"cannot be read ({error.strerror})"
            raise ConfigError(error.filename, None, cause, "check DD_RUNS_DIR") from None
    if token is None:
        raise HarnessError(f"there is no checkpoint in {place}", "run `dd-harness verify`")
    print(plain(token.strip()))


@commands.command()
def keys(url: Url = None, config: Config = None) -> None:
    """Print every public key that has signed, as JWKS, for `verify --jwks`."""
    if url:
        print_json(Remote(url).get("/.well-known/jwks.json"))
    else:
        found = local.reading(settings_from(config), lambda store: store.public_keys())
        print_json({"keys": found})


@commands.command()
def rotate_key(
    reason: Annotated[str | None, typer.Option(help="Why; the ledger keeps it.")] = None,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Sign with a new key from now on. The old one stays published."""
    from dd_harness.transport.rest.admin import Rotation
    from dd_harness.transport.rest.operations import validated

    settings, why = settings_from(config), validated(Rotation, {"reason": reason}).reason

    async def rotate(store: Store) -> str:
        entry = await store.rotate_key(*deed(store, local.operator(settings), reason=why))
        return str(entry.facts["jwk"]["kid"])

    if server := Remote.writing(url, settings):
        kid = server.post("/admin/rotate-key", {"reason": why})["kid"]
    else:
        kid = local.writing(settings, rotate)
    if as_json:
        print_json({"kid": kid})
    else:
        print(f"key {plain(kid)} signs from now on")


@commands.command()
def migrate(as_json: AsJson = False, config: Config = None) -> None:
    """Move the ledger in DD_RUNS_DIR, and the projects, to DD_DATABASE_URL. Resumes if cut off."""
    settings = settings_from(config)
    database = _in_database(
        settings, "set it to the database that is to hold the ledger"
    ).database()
    from dd_harness.ledger.postgres.maintenance import move
    from dd_harness.ledger.postgres.release_files import move_released
    from dd_harness.projects.postgres import move_projects

    runs, counts = settings.path("runs"), {"projects": 0, "released_files": 0}

    def the_rest() -> None:
        if settings.projects_dir:
            counts["projects"] = move_projects(settings.projects_dir, database)
        counts["released_files"] = move_released(runs / KEPT_DIR, database)

    with _progress() as show:
        report, moved = move(runs, required(settings.keys_dir), database, the_rest, show)
    if as_json:
        print_json({"ledger": report.ledger, "moved": moved, "entries": report.entries, **counts})
    elif moved:
        held = f"entries: {report.entries}, projects: {counts['projects']}"
        print(plain(f"ledger {report.ledger} is now in the database ({held})"))
        print(plain(f"erasures no longer reach the copy in {runs}, so delete it once you are sure"))
        print(
            plain(f"its keys are in {settings.keys_dir}: keep those, and share them with replicas")
        )
    else:
        print(plain(f"ledger {report.ledger} is in the database already"))


@commands.command()
def dump(
    directory: Annotated[Path, typer.Argument(help="A folder that is new or empty.")],
    config: Config = None,
) -> None:
    """Write the database's ledger as JSONL files, which `verify` reads without the database."""
    place = _in_database(settings_from(config), "a ledger in files needs only to be copied")
    database = place.database()
    from dd_harness.ledger.postgres.maintenance import dump_to

    print(plain(f"wrote {dump_to(directory, database)} entries to {directory}"))


@commands.command()
def reindex(config: Config = None) -> None:
    """Make the database's look-up tables again from its entries. Writers wait meanwhile."""
    remedy = "for a ledger in files, stop the server and delete index.sqlite"
    database = _in_database(settings_from(config), remedy).database()
    from dd_harness.ledger.postgres.maintenance import derive_again

    with _progress() as show:
        count = derive_again(database, show)
    print(f"indexed {count} entries")


def _in_database(settings: Settings, remedy: str) -> InDatabase:
    if settings.database_url is None:
        raise HarnessError("DD_DATABASE_URL is not set", remedy)
    return InDatabase(settings.database_url)


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int | None], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("verifying", total=None)
        yield lambda doing, done, of: progress.update(
            bar, description=doing, completed=done, total=of
        )
