"""The bench command."""

import typer

app = typer.Typer()
