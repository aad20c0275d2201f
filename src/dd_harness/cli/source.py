"""`dd-harness source`."""

import typer

app = typer.Typer()
