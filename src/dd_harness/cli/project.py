"""`dd-harness project`."""

import typer

app = typer.Typer()
