"""`dd-harness store`."""

import typer

app = typer.Typer()
