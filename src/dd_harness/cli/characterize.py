"""`dd-harness characterize`."""

import typer

app = typer.Typer()
