"""`dd-harness crate`."""

from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from dd_harness.cli import local
from dd_harness.cli.api_client import Remote
from dd_harness.cli.shared import Config, Url, plain, settings_from
from dd_harness.ledger import crates, listing
from dd_harness.ledger.store import Reader

app = typer.Typer()


@app.command()
def crate(
    invocation_id: Annotated[str, typer.Argument(help="The run's id.")],
    out: Annotated[Path, typer.Option("--out", help="A folder. No file in it is replaced.")],
    config: Config = None,
    url: Url = None,
) -> None:
    """Write a run's Process Run Crate, unpacked."""

    async def built(store: Reader) -> bytes:
        return crates.zipped(await listing.find(store, None, invocation_id))

    zipped = _fetched(url, invocation_id) if url else local.reading(settings_from(config), built)
    for name in crates.unpack(zipped, out):
        print(plain(out / name))


def _fetched(url: str, invocation_id: str) -> bytes:
    path = f"/runs/{quote(invocation_id, safe='', errors='replace')}/crate"
    with Remote(url).stream("GET", path) as reply:
        return reply.read()
