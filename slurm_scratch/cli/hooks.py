"""The commands that install and run the hooks."""

import typer

app = typer.Typer()
