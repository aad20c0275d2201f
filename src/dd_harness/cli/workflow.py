"""`dd-harness workflow`."""

import typer

app = typer.Typer()
