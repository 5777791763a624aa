"""The trash. Putting a tree there is one rename, however large it is; the sweep deletes it later."""

import os
import time
from typing import NamedTuple

from slurm_scratch.jobs import places
from slurm_scratch.jobs.tree import Directory


class Item(NamedTuple):
    path: str
    # What it was: a job's id, "stray", "parked" and so on.
    label: str
    since: float


def put(root: str, name: str, parent: Directory | None, label: str) -> bool:
    """Move whatever has this name into the trash. False if nothing has. With no `parent`, it is our own path."""
    target = places.state(root, f"trash/{int(time.time())}.{os.urandom(4).hex()}.{label}")
    try:
        os.rename(name, target, src_dir_fd=parent.fd if parent else None)
    except FileNotFoundError:
        if not os.path.isdir(os.path.dirname(target)):
            raise
        return False
    return True


def read_all(root: str) -> list[Item]:
    """Oldest first. Only root may look."""
    items = []
    for name in places.names(places.state(root, "trash")):
        since, _, rest = name.partition(".")
        path = places.state(root, f"trash/{name}")
        items.append(Item(path, rest.partition(".")[2], int(since) if since.isdecimal() else 0))
    return items


def hurry_flag() -> str:
    """While this file exists, a job is waiting for the space that the trash holds."""
    return f"{places.RUN}/hurry"
