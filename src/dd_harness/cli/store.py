"""`dd-harness store`."""

from pathlib import Path
from typing import Annotated

import typer

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.cli.access import Access
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Config,
    plain,
    print_json,
    print_result,
    progress_bar,
    settings_from,
)
from dd_harness.ledger.backends import InDatabase
from dd_harness.ledger.erasure import deed
from dd_harness.ledger.keys import required
from dd_harness.ledger.manifests import KEPT_DIR
from dd_harness.ledger.store import Reader, Store
from dd_harness.settings import Settings
from dd_sdk.documents import Json

app = Commands()
commands = app.group("store")


@commands.command()
def checkpoint(
    at: Access,
) -> None:
    """Print the current checkpoint. Keep it elsewhere, for `verify --checkpoint`."""
    if at.named:
        print(plain(at.named.get("/checkpoint")["checkpoint"]))
        return
    place = at.settings.ledger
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
def keys(
    at: Access,
) -> None:
    """Print every public key that has signed, as JWKS, for `verify --jwks`."""

    async def here(store: Reader) -> Json:
        return {"keys": await store.public_keys()}

    print_json(at.get("/.well-known/jwks.json", here=here))


@commands.command()
def rotate_key(
    at: Access,
    reason: Annotated[str | None, typer.Option(help="Why; the ledger keeps it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Sign with a new key from now on. The old one stays published."""
    from dd_harness.transport.rest.admin import Rotation
    from dd_harness.transport.rest.operations import validated

    why = validated(Rotation, {"reason": reason}).reason

    async def here(store: Store) -> Json:
        entry = await store.rotate_key(*deed(store, at.operator(), reason=why))
        return {"kid": entry.facts["jwk"]["kid"]}

    done = at.post("/admin/rotate-key", {"reason": why}, here)
    print_result(done, as_json, [f"key {done['kid']} signs from now on"])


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

    with progress_bar() as show:
        report, moved = move(runs, required(settings.keys_dir), database, the_rest, show)
    held = f"entries: {report.entries}, projects: {counts['projects']}"
    lines = [
        f"ledger {report.ledger} is now in the database ({held})",
        f"erasures no longer reach the copy in {runs}, so delete it once you are sure",
        f"its keys are in {settings.keys_dir}: keep those, and share them with replicas",
    ]
    done = {"ledger": report.ledger, "moved": moved, "entries": report.entries, **counts}
    print_result(
        done, as_json, lines if moved else [f"ledger {report.ledger} is in the database already"]
    )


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

    with progress_bar() as show:
        count = derive_again(database, show)
    print(f"indexed {count} entries")


def _in_database(settings: Settings, remedy: str) -> InDatabase:
    if settings.database_url is None:
        raise HarnessError("DD_DATABASE_URL is not set", remedy)
    return InDatabase(settings.database_url)
