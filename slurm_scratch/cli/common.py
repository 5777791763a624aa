"""What several groups of commands share."""

import json
import os
from collections.abc import Callable
from typing import Annotated

import typer

from slurm_scratch.errors import ScratchError, UsageError

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Fleet = Annotated[bool, typer.Option("--fleet", help="The whole cluster, from fleet.directory; for root.")]
User = Annotated[str | None, typer.Option("--user", metavar="USER", help="Only this user's; for root.")]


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


def at_most_one(options: dict[str, object]) -> None:
    """`options` maps each name to what was given for it."""
    given = [name for name, value in options.items() if value is not None and value is not False]
    if len(given) > 1:
        raise UsageError(f"give {given[0]} or {given[1]}, not both")
