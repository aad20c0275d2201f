"""`dd-harness demo`."""

import typer

app = typer.Typer()
