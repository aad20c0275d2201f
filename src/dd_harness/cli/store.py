"""`dd-harness store`."""

from typing import Annotated

import typer

from dd_harness.cli import ledger
from dd_harness.cli.remote import Remote
from dd_harness.cli.shared import AsJson, Config, Url, plain, print_json, settings_from
from dd_harness.errors import ConfigError
from dd_harness.runs.erasure import deed
from dd_harness.store.protocol import Store
from dd_harness.store.receipts import CHECKPOINT_FILE

commands = typer.Typer(help="The ledger's checkpoints and keys.", no_args_is_help=True)
app = typer.Typer()
app.add_typer(commands, name="store")


@commands.command()
def checkpoint(url: Url = None, config: Config = None) -> None:
    """Print the current checkpoint. Keep it elsewhere, for `verify --checkpoint`."""
    if url:
        print(plain(Remote(url).get("/checkpoint")["checkpoint"]))
        return
    path = settings_from(config).path("runs") / CHECKPOINT_FILE
    try:
        print(plain(path.read_text(errors="replace").strip()))
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
        raise ConfigError(path, None, cause, "check DD_RUNS_DIR") from None


@commands.command()
def keys(url: Url = None, config: Config = None) -> None:
    """Print every public key that has signed, as JWKS, for `verify --jwks`."""
    if url:
        print_json(Remote(url).get("/.well-known/jwks.json"))
    else:
        found = ledger.reading(settings_from(config), lambda store: store.public_keys())
        print_json({"keys": found})


@commands.command()
def rotate_key(
    reason: Annotated[str | None, typer.Option(help="Why; the ledger keeps it.")] = None,
    url: Url = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Sign with a new key from now on. The old one stays published."""
    from dd_harness.transport.admin import Rotation
    from dd_harness.transport.operations import validated

    settings, why = settings_from(config), validated(Rotation, {"reason": reason}).reason

    async def rotate(store: Store) -> str:
        entry = await store.rotate_key(*deed(store, ledger.operator(settings), reason=why))
        return str(entry.facts["jwk"]["kid"])

    if server := Remote.writing(url, settings):
        kid = server.post("/admin/rotate-key", {"reason": why})["kid"]
    else:
        kid = ledger.writing(settings, rotate)
    if as_json:
        print_json({"kid": kid})
    else:
        print(f"key {plain(kid)} signs from now on")
