"""`dd-harness release`."""

import typer

app = typer.Typer()
