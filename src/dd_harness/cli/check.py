"""`dd-harness check`."""

import typer

app = typer.Typer()
