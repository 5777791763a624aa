"""The `scratch` command.

Each group's module imports what does the work inside its commands, so that a command pays only for
its own imports.
"""

import gc
import io
import sys
from typing import Annotated

import typer

from slurm_scratch import __version__
from slurm_scratch.cli import bench, cache, disks, health, hooks, inside, staging, sync
from slurm_scratch.errors import ScratchError, explain_with_path
from slurm_scratch.text import say

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (staging, sync, inside, cache, health, bench, disks, hooks):
    app.add_typer(group.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"slurm-scratch {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Node-local scratch space for Slurm jobs."""


def main() -> None:
    gc.set_threshold(100_000)  # Imports and copies make objects by the thousand, and few cycles.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may hold what the terminal's encoding lacks. Typer deals with a closed pipe, if it meets it.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app()
    except ScratchError as error:
        say(str(error), error.hint)
        sys.exit(error.exit_status)
    except OSError as error:
        say(explain_with_path(error))
        sys.exit(1)
    finally:
        try:
            sys.stderr.flush()
        except (OSError, AttributeError):  # Python would try again as it exits, and change the status to 120.
            sys.stderr = None
        gc.freeze()  # Or Python goes through every object as it exits, which is slow once botocore is loaded.
