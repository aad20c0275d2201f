"""`dd-harness evaluate`."""

import typer

app = typer.Typer()
