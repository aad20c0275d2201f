"""`dd-harness login`."""

import typer

app = typer.Typer()
