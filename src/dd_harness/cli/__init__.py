"""The `dd-harness` command. Exit 0 is success, 1 a finding, 2 wrong usage or settings.

A command is a function in its module's `app`, and a line in `COMMANDS`. `access` takes it to a
server or to the deployment's files, and `shared` has the common options and ways to print.
"""

import atexit
import gc
import sys
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from dd_harness.base.errors import HarnessError
from dd_harness.cli import shared

COMMANDS = {
    "serve": ("serve", "Serve the agents that the profile permits."),
    "demo": ("demo", "Start the harness and the reference agents, and question them."),
    "init": ("init", "Write a starter deployment."),
    "check": ("check", "Check the settings, profile, pins, agents and database."),
    "call": ("call", "Make one governed call."),
    "runs": ("runs", "List, read, export, replay and erase runs."),
    "report": ("report", "Sum up a period: use, refusals, cost and approvals."),
    "verify": ("verify", "Check the ledger, or one answer against its receipt."),
    "crate": ("runs", "Write a run's Process Run Crate."),
    "source": ("source", "Import, pin, search and compare sources."),
    "claims": ("claims", "Check answers against their evidence."),
    "tools": ("tools", "List what the MCP servers offer."),
    "store": ("store", "The ledger's checkpoints, keys and storage."),
    "project": ("project", "Keep the record of a dataset's way to deposit."),
    "review": ("review", "Decide what waits for a steward."),
    "login": ("login", "Sign in to a server."),
    "whoami": ("login", "Say whom a server takes you for."),
    "eval": ("evaluate", "Measure a configuration on frozen cases."),
    "characterize": ("characterize", "Replay scenarios, and report any difference."),
    "release": ("release", "Freeze, measure and publish the configuration."),
    "feedback": ("feedback", "Rate and correct runs, and verify corrections."),
    "workflow": ("workflow", "Check, draw, run and replay workflows."),
}
"""Each command's module in this package, and its line in `--help`."""


class _OnDemand(TyperGroup):
    """Imports only the command that is run, since importing them all takes over a second."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in COMMANDS:
            module = import_module(f"{__name__}.{COMMANDS[args[0]][0]}")
            command = typer.main.get_group(module.app).commands[args[0]]
            command.help = command.help or COMMANDS[args[0]][1]
            _hide_flag_types(command, ctx)
            self.add_command(command)
        return super().resolve_command(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self, ctx)
        super().format_help(ctx, formatter)


def _hide_flag_types(command: Any, ctx: Any) -> None:
    """Typer's help would show `<bool>` beside a flag, which takes no value."""
    for option in command.get_params(ctx):
        if getattr(option, "is_flag", False):
            option.metavar = ""
    for below in getattr(command, "commands", {}).values():
        _hide_flag_types(below, ctx)


app = typer.Typer(
    cls=_OnDemand,
    help="Govern A2A agents: apply a profile, check citations, keep a verifiable ledger.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(shared.leading_options)


def main() -> None:
    # httpx would import its own command line, and with it click, rich and pygments.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    gc.set_threshold(20_000)  # imports make many objects and no garbage
    atexit.register(gc.freeze)  # or the interpreter searches them all for cycles as it exits
    try:
        app(prog_name="dd-harness")
    except HarnessError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
