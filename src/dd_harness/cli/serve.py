"""`dd-harness serve`."""

import logging
from typing import Annotated

import typer
import uvloop

from dd_harness.cli.shared import Config, settings_from

app = typer.Typer()


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port; 0 takes a free one.")] = 8100,
    config: Config = None,
) -> None:
    """Serve the agents that the profile permits, until SIGTERM or Ctrl-C."""
    from dd_harness import server  # the other commands start faster without it

    settings = settings_from(config)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    uvloop.run(server.serve(settings, host, port))
