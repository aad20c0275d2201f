"""`dd-harness review`."""

import typer

app = typer.Typer()
