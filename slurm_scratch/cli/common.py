"""What several groups of commands share."""

import json
import os
from typing import Annotated

import typer

from slurm_scratch.errors import ScratchError

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    """A dataclass is printed as its fields."""
    print(json.dumps(value, indent=2, default=vars))


def need_root(command: str) -> None:
    if os.geteuid():
        raise ScratchError(f"{command} needs root", f"run `sudo scratch {command}`")
