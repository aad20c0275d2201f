"""`dd-harness feedback`."""

import typer

app = typer.Typer()
