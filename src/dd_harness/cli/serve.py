"""`dd-harness serve`."""

import signal
import sys
from enum import StrEnum
from typing import Annotated

import typer
import uvloop

from dd_harness.cli.shared import Config, settings_from

app = typer.Typer()

_STOPS = (signal.SIGTERM, signal.SIGINT)


class LogFormat(StrEnum):
    AUTO = "auto"
    JSON = "json"
    TEXT = "text"


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port; 0 takes a free one.")] = 8100,
    log_format: Annotated[
        LogFormat,
        typer.Option(envvar="DD_LOG_FORMAT", help="auto: text on a terminal, otherwise JSON."),
    ] = LogFormat.AUTO,
    config: Config = None,
) -> None:
    """Serve the agents that the profile permits, until SIGTERM or Ctrl-C."""
    # Until the server takes the signals over: a stop has nothing to drain, and a reload waits.
    for signum in _STOPS:
        signal.signal(signum, lambda *_: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

    from dd_harness import server  # the other commands start faster without these
    from dd_harness.telemetry.logs import Log

    settings = settings_from(config)
    if log_format is LogFormat.AUTO:
        log_format = LogFormat.TEXT if sys.stderr.isatty() else LogFormat.JSON
    log = Log(sys.stderr.fileno(), as_json=log_format is LogFormat.JSON)
    log.install()
    try:
        uvloop.run(server.serve(settings, host, port, log))
    finally:
        for signum in (*_STOPS, signal.SIGHUP):  # one that comes now must not change the exit code
            signal.signal(signum, signal.SIG_IGN)
