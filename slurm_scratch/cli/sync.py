"""The command that brings a job's nodes to one state."""

from typing import Annotated

import typer

from slurm_scratch.cli.common import Json, print_json

app = typer.Typer()


@app.command()
def sync(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file or directory inside $LOCAL_SCRATCH.")],
    *,
    as_json: Json = False,
) -> None:
    """Give every node the files that the others have in PATH."""
    from slurm_scratch import config
    from slurm_scratch.staging.sync import caller

    synced = caller.sync(path, config.load())
    if as_json:
        print_json(synced)
