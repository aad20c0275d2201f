"""The `dd-harness` command. Exit 0 is success, 1 a finding, 2 wrong usage or settings."""

import sys

import typer

from dd_harness.cli import (
    call,
    characterize,
    check,
    crate,
    demo,
    evaluate,
    feedback,
    init,
    login,
    project,
    release,
    review,
    runs,
    serve,
    shared,
    source,
    store,
    verify,
    workflow,
)
from dd_harness.errors import HarnessError

app = typer.Typer(
    help="Govern A2A agents: apply a profile, check citations, keep a verifiable ledger.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(shared.leading_options)
for commands in (
    serve,
    demo,
    init,
    check,
    call,
    runs,
    verify,
    crate,
    source,
    store,
    project,
    review,
    login,
    evaluate,
    characterize,
    release,
    feedback,
    workflow,
):
    app.add_typer(commands.app)


def main() -> None:
    try:
        app(prog_name="dd-harness")
    except HarnessError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
