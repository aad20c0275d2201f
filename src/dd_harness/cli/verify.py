"""`dd-harness verify`."""

import typer

app = typer.Typer()
