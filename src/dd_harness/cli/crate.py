"""`dd-harness crate`."""

import asyncio
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from dd_harness import provenance
from dd_harness.cli.shared import Config, Url, plain, settings_from
from dd_harness.runs import listing
from dd_harness.settings import Settings, open_reader

app = typer.Typer()


@app.command()
def crate(
    invocation_id: Annotated[str, typer.Argument(help="The run's id.")],
    out: Annotated[Path, typer.Option("--out", help="A folder. No file in it is replaced.")],
    config: Config = None,
    url: Url = None,
) -> None:
    """Write a run's Process Run Crate, unpacked."""
    if url:
        zipped = _fetched(url, invocation_id)
    else:
        zipped = asyncio.run(_built(settings_from(config), invocation_id))
    for name in provenance.unpack(zipped, out):
        print(plain(out / name))


async def _built(settings: Settings, invocation_id: str) -> bytes:
    store = open_reader(settings)
    try:
        return provenance.zipped(await listing.find(store, None, invocation_id))
    finally:
        await store.close()


def _fetched(url: str, invocation_id: str) -> bytes:
    from dd_harness.cli.remote import Remote

    path = f"/runs/{quote(invocation_id, safe='', errors='replace')}/crate"
    with Remote(url).stream("GET", path) as reply:
        return reply.read()
