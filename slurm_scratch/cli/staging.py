"""The commands that move data."""

import typer

app = typer.Typer()
