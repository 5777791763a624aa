"""The trash. Putting a tree there is one rename, however large it is; the sweep deletes it later."""

import os
import time
from typing import NamedTuple

from slurm_scratch.jobs import places


class Item(NamedTuple):
    path: str
    # What it was: a job's id, "stray", "parked" and so on.
    label: str
    since: float


def put(root: str, name: str, parent: int | None, label: str) -> bool:
    """Move `name`, in the open directory `parent` or else a path of our own. False if it is not there."""
    target = places.state(root, f"trash/{int(time.time())}.{os.urandom(4).hex()}.{label}")
    try:
        os.rename(name, target, src_dir_fd=parent)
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
