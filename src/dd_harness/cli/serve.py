"""`dd-harness serve`."""

import signal
import sys
from collections.abc import Callable, Coroutine
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer
import uvloop

from dd_harness.cli.shared import Config, settings_from

if TYPE_CHECKING:
    from dd_harness.transport.logs import Log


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
    workbench: Annotated[
        bool, typer.Option("--workbench", help="Also serve the browser pages, at /workbench/.")
    ] = False,
    config: Config = None,
) -> None:
    """Serve the agents that the profile permits, until SIGTERM or Ctrl-C."""

    def serving(log: "Log") -> Coroutine[Any, Any, None]:
        from dd_harness import server  # the other commands start faster without it

        return server.serve(settings_from(config), host, port, log, workbench=workbench)

    run_until_stopped(serving, log_format)


def run_until_stopped(
    serving: Callable[["Log"], Coroutine[Any, Any, None]], log_format: LogFormat
) -> None:
    # Until the server takes the signals over: a stop has nothing to drain, and a reload waits.
    for signum in _STOPS:
        signal.signal(signum, lambda *_: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

    from dd_harness.transport.logs import Log

    if log_format is LogFormat.AUTO:
        log_format = LogFormat.TEXT if sys.stderr.isatty() else LogFormat.JSON
    log = Log(sys.stderr.fileno(), as_json=log_format is LogFormat.JSON)
    log.install()
    try:
        uvloop.run(serving(log))
    finally:
        for signum in (*_STOPS, signal.SIGHUP):  # one that comes now must not change the exit code
            signal.signal(signum, signal.SIG_IGN)
