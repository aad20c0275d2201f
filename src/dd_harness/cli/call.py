"""`dd-harness call`."""

import typer

app = typer.Typer()
