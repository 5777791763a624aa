"""What several groups of commands share."""

import json
import os
from collections.abc import Callable
from typing import Annotated

import typer

from slurm_scratch.errors import ScratchError, UsageError

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    """A dataclass is printed as its fields."""
    print(json.dumps(value, indent=2, default=vars))


def need_root(command: str) -> None:
    if os.geteuid():
        raise ScratchError(f"{command} needs root", f"run `sudo scratch {command}`")


def parsed(option: str, text: str | None, parse: Callable[[str], float]) -> float | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
