"""The commands that choose and provision disks."""

import typer

app = typer.Typer()
