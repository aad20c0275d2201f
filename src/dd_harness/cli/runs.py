"""`dd-harness runs`."""

import typer

app = typer.Typer()
