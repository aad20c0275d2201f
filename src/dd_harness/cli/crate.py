"""`dd-harness crate`."""

import typer

app = typer.Typer()
