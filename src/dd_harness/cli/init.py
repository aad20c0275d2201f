"""`dd-harness init`."""

import typer

app = typer.Typer()
