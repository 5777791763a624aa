"""After an epilog: deletes a small tree there and then, and starts a sweep only if one has work to do."""

from __future__ import annotations

import os
import select
import time

from slurm_scratch.jobs import background, history, places, records, requeued, space, trash, tree
from slurm_scratch.lean import TYPE_CHECKING, suppress

if TYPE_CHECKING:
    from slurm_scratch.config import Config
    from slurm_scratch.jobs.records import Record

_MOST_FILES, _MOST_BYTES = 200, 16 << 20
# The longest that a job's end waits for the deletion, whatever the tree or the disk does.
_PATIENCE = 0.25
# Sweeps also retry rescues and find what ended jobs left, and a node may have no timer.
_SWEEP_EVERY = 60


def after(config: Config, trashed: Record | None) -> None:
    """`trashed` is the job, if all that its epilog did was to put its directory in the trash."""
    stamp = f"{places.RUN}/swept"
    with suppress(OSError):
        if (
            trashed
            and (_delete_if_small(config.root, trashed) or _is_being_emptied())
            and not _has_strays(config.root, trashed.user)
            and not space.shortfall(config)
            and 0 <= time.time() - os.stat(stamp).st_mtime < _SWEEP_EVERY
        ):
            return
    with suppress(OSError):
        places.write(stamp, "")
    background.start("sweep", "hook")


def _delete_if_small(root: str, record: Record) -> bool:
    """The work is a child's, since a call that waits for the disk cannot be given up."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            # Slurm waits for a hook's output to close.
            os.closerange(0, 3)
            label = history.owner_of(record).label
            (item,) = (item for item in trash.read_all(root) if item.label == label)
            if _is_small(item.path):
                trash.delete(root, item)
                os.write(writer, b"gone")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], _PATIENCE)[0]:
            return False
        os.waitpid(child, 0)
        return bool(pipe.read(4))


def _is_small(path: str) -> bool:
    files = size = 0

    def count(found: os.stat_result) -> None:
        nonlocal files, size
        files, size = files + 1, size + max(found.st_size, found.st_blocks * 512)
        if files > _MOST_FILES or size > _MOST_BYTES:
            raise TimeoutError  # An OSError, which ends the walk.

    tree.stat_each(path, count)
    return files <= _MOST_FILES and size <= _MOST_BYTES


def _is_being_emptied() -> bool:
    """Whoever holds this lock looks at the trash once more after releasing it."""
    try:
        with places.Lock("trash", 0):
            return False
    except TimeoutError:
        return True


def _has_strays(root: str, user: str) -> bool:
    """Whether the user has files beside their jobs' directories, and no job left."""
    with requeued.user_directory(root, user) as directory, os.scandir(directory.fd) as entries:
        first = next(entries, None)
    if not first or os.path.exists(records.path(root, first.name)):
        return False
    return all(record.user != user for record in records.read_all(root))
