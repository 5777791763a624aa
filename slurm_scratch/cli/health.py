"""The commands that report on a node."""

import typer

app = typer.Typer()
