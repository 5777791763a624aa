"""The trash. Putting a tree there is one rename, however large it is; the sweep deletes it later."""

import os
import time

from slurm_scratch.jobs import history, places, tree
from slurm_scratch.lean import Callable, NamedTuple, suppress


class Item(NamedTuple):
    path: str
    # What it was: the label of a job's `history.Owner`, "stray", "cache" and so on.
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


def put_each(root: str, names: list[str], parent: int, label: str) -> None:
    """Move `names` as one item. They are gathered elsewhere, since a sweep may be emptying the trash."""
    places.make_directory(filling := places.state(root, "filling"), 0o700)
    try:
        for name in names:
            with suppress(FileNotFoundError):
                os.rename(name, f"{filling}/{os.urandom(8).hex()}", src_dir_fd=parent)
    finally:
        put(root, filling, None, label)


def read_all(root: str) -> list[Item]:
    """What is in the trash, oldest first. Only root may look."""
    items = []
    for name in places.names(places.state(root, "trash")):
        since, _, rest = name.partition(".")
        path = places.state(root, f"trash/{name}")
        items.append(Item(path, rest.partition(".")[2], int(since) if since.isdecimal() else 0))
    return items


def delete(root: str, item: Item, tick: Callable[[], None] = lambda: None) -> None:
    """Delete the item and, if it was a job's, log how much it held. Raises the first obstacle."""
    parent, name = os.path.split(item.path)
    gone = history.Deleted()
    with tree.Directory(parent) as directory:
        if obstacle := tree.delete(directory, name, tick, gone):
            # A process that outlived its job may have added files during the first pass.
            obstacle = tree.delete(directory, name, tick, gone)
    if gone.counts["files"] and (owner := history.owner_in(item.label)):
        history.add(root, "deleted", owner, **gone.counts)
    if obstacle:
        raise obstacle
